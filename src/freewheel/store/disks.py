"""Tells a machine's own disks from file systems that other hosts may mount too."""

from functools import lru_cache
from pathlib import Path

import psutil

LOCAL_TYPES = frozenset("apfs bcachefs btrfs ext2 ext3 ext4 f2fs hfs overlay ramfs tmpfs xfs zfs".split())
"""Any other may be NFS, Lustre, a bucket behind FUSE or the like."""


@lru_cache(maxsize=256)
def is_local(folder: Path) -> bool:
    resolved = folder.resolve()
    partitions = psutil.disk_partitions(all=True)
    mounts = [mount for mount in partitions if resolved.is_relative_to(mount.mountpoint)]
    # Of two that are mounted at one place, the later covers the earlier.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype in LOCAL_TYPES

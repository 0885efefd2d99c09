#!/usr/bin/env bash
# Runs a command in a network of its own that has only loopback, so that nothing it starts can call out.
exec bwrap --dev-bind / / --unshare-net --die-with-parent --setenv HF_HUB_OFFLINE 1 "$@"

"""The plain data that passes between the parts of a run. Import it from here.

Start at `episodes.py`, and then read `traces.py` and `steps.py`.
"""

from freewheel.records.briefs import Brief, FileLocation, PrefixPlace, TraceSummary
from freewheel.records.episodes import (
    FINAL_PART,
    PASSING_REWARD,
    POLICY,
    START,
    Ending,
    Episode,
    Exceeded,
    FinalState,
    total_reward,
)
from freewheel.records.messages import (
    AddedTool,
    ContextEdit,
    ContextPiece,
    Message,
    ToolCall,
    is_trained_turn,
)
from freewheel.records.steps import SequenceId, StepRecord, StepResult
from freewheel.records.tasks import ProposedTask, Task, as_task
from freewheel.records.timing import Span, median_and_p99
from freewheel.records.traces import LEAST_TAIL, NOT_SAMPLED, TeacherScores, Trace, TraceOutline
from freewheel.records.weights import BroadcastInit, Snapshot, Transport, WeightChecksums

__all__ = [
    "FINAL_PART",
    "LEAST_TAIL",
    "NOT_SAMPLED",
    "PASSING_REWARD",
    "POLICY",
    "START",
    "AddedTool",
    "Brief",
    "BroadcastInit",
    "ContextEdit",
    "ContextPiece",
    "Ending",
    "Episode",
    "Exceeded",
    "FileLocation",
    "FinalState",
    "Message",
    "PrefixPlace",
    "ProposedTask",
    "SequenceId",
    "Snapshot",
    "Span",
    "StepRecord",
    "StepResult",
    "Task",
    "TeacherScores",
    "ToolCall",
    "Trace",
    "TraceOutline",
    "TraceSummary",
    "Transport",
    "WeightChecksums",
    "as_task",
    "is_trained_turn",
    "median_and_p99",
    "total_reward",
]

from .client.blocking import BlockingCluster as BlockingCluster, connect_blocking as connect_blocking
from .client.cluster import Cluster as Cluster, connect as connect
from .futures.executor import Executor as Executor
from .lifecycle.policy import (
    Cache as Cache,
    Checkpoint as Checkpoint,
    Pack as Pack,
    Resubmit as Resubmit,
    RightSize as RightSize,
)
from .lifecycle.standalone import arun as arun, run as run
from .model.capacity import Capacity as Capacity, Estimate as Estimate, Pool as Pool
from .model.errors import (
    AuthError as AuthError,
    GridError as GridError,
    InvalidSettings as InvalidSettings,
    InvalidSpec as InvalidSpec,
    JobFailed as JobFailed,
    JobNotFound as JobNotFound,
    Rejected as Rejected,
    Unavailable as Unavailable,
    Unsupported as Unsupported,
)
from .model.handle import JobHandle as JobHandle
from .model.outcome import Outcome as Outcome
from .model.spec import JobSpec as JobSpec
from .model.status import (
    Cause as Cause,
    ElementStatus as ElementStatus,
    JobState as JobState,
    JobStatus as JobStatus,
    Usage as Usage,
)
from .placement.plan import Candidate as Candidate, Plan as Plan
from .placement.planner import place as place
from .sheets.reading import read_sheet as read_sheet

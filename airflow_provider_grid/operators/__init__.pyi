from .ai_cluster import AIClusterJobOperator as AIClusterJobOperator
from .control import GridJobControlOperator as GridJobControlOperator
from .deepsquare import (
    DeepSquareJobOperator as DeepSquareJobOperator,
    DeepSquareTopUpOperator as DeepSquareTopUpOperator,
)
from .google_batch import GoogleBatchJobOperator as GoogleBatchJobOperator
from .grid_engine import GridEngineJobOperator as GridEngineJobOperator
from .htcondor import HTCondorJobOperator as HTCondorJobOperator
from .job import GridJobOperator as GridJobOperator
from .kubernetes import KubernetesJobOperator as KubernetesJobOperator
from .orphans import GridOrphansOperator as GridOrphansOperator
from .slurm import SlurmJobOperator as SlurmJobOperator
from .tes import TesJobOperator as TesJobOperator

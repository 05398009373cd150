from .ai_cluster import AIClusterJobOperator as AIClusterJobOperator
from .control import GridJobControlOperator as GridJobControlOperator
from .deepsquare import (
    DeepSquareJobOperator as DeepSquareJobOperator,
    DeepSquareTopUpOperator as DeepSquareTopUpOperator,
)
from .google_batch import GoogleBatchJobOperator as GoogleBatchJobOperator
from .job import GridJobOperator as GridJobOperator
from .orphans import GridOrphansOperator as GridOrphansOperator
from .slurm import SlurmJobOperator as SlurmJobOperator
from .tes import TesJobOperator as TesJobOperator

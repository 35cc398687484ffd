# For editors and type checkers, which cannot follow the lazy imports in `__init__.py`.

from . import models as models
from . import tfrecord as tfrecord
from .compat.estimator import enable_estimator as enable_estimator
from .dataset.dataset import Dataset as Dataset
from .dataset.dataset import open_dataset as open_dataset
from .errors import SparkMLError as SparkMLError
from .evaluation.evaluate import evaluate as evaluate
from .evaluation.predict import predict as predict
from .evaluation.result import Evaluation as Evaluation
from .evaluation.udf import predict_udf as predict_udf
from .exporting.export import export as export
from .exporting.result import Export as Export
from .preprocess.prepare import prepare as prepare
from .profiling.function import profile_function as profile_function
from .profiling.profile import profile as profile
from .profiling.result import Profile as Profile
from .search.space import choice as choice
from .search.space import constant as constant
from .search.space import integer as integer
from .search.space import loguniform as loguniform
from .search.space import uniform as uniform
from .training.estimator.trainer import EstimatorTrainer as EstimatorTrainer
from .training.keras.trainer import KerasTrainer as KerasTrainer
from .training.trial import Trial as Trial
from .tuning.background import tune_in_background as tune_in_background
from .tuning.debug import debug_trial as debug_trial
from .tuning.result import SearchResult as SearchResult
from .tuning.result import TrialResult as TrialResult
from .tuning.result import open_search as open_search
from .tuning.train import train as train
from .tuning.tune import tune as tune

__version__: str

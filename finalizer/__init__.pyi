"""The public API. `lazy_loader` reads this file at run time, and needs its imports relative."""

from .base.errors import CheckError as CheckError
from .base.errors import FinalizerError as FinalizerError
from .base.errors import InputError as InputError
from .base.errors import MismatchError as MismatchError
from .base.errors import RequestError as RequestError
from .check.report import OutputReport as OutputReport
from .check.report import SignatureReport as SignatureReport
from .check.report import VerifyReport as VerifyReport
from .measure.drift.report import CompareReport as CompareReport
from .measure.speed.report import BenchReport as BenchReport
from .release.publishing.history import versions as versions
from .release.publishing.promote import promote as promote
from .release.publishing.reports import PromoteReport as PromoteReport
from .release.publishing.reports import RollbackReport as RollbackReport
from .release.publishing.reports import Version as Version
from .release.publishing.reports import VersionsReport as VersionsReport
from .release.publishing.rollback import rollback as rollback
from .release.reports import FinalizeReport as FinalizeReport
from .release.reports import GraftReport as GraftReport
from .serving.client import Client as Client
from .serving.embedded.serve import serve as serve
from .training.estimator.export import export_estimator as export_estimator
from .training.estimator.exporter import FinalizeExporter as FinalizeExporter
from .training.estimator.use_cache import use_cache as use_cache
from .training.keras.callback import FinalizeCallback as FinalizeCallback
from .training.keras.export import export_model as export_model
from .training.sources.functions import bench as bench
from .training.sources.functions import compare as compare
from .training.sources.functions import finalize as finalize
from .training.sources.functions import graft as graft
from .training.sources.functions import inspect as inspect
from .training.sources.functions import publish as publish
from .training.sources.functions import verify as verify
from .training.v1.declare.api import precompute as precompute
from .training.v1.declare.api import run_at_end as run_at_end
from .training.v1.hooks.finalize_hook import FinalizeHook as FinalizeHook
from .training.v1.hooks.restore_hook import RestoreHook as RestoreHook
from .training.v1.hooks.update_hook import UpdateHook as UpdateHook
from .training.v1.hooks.updater import UpdateContext as UpdateContext

__version__: str

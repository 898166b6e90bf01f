"""What `train` is asked to do, and the job that this comes to once the store and the earlier runs have been read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dist_iova import models
from dist_iova.runs.folder import Origin, RunFolder
from dist_iova.runs.manifest import Lineage, StoredConfig
from dist_iova.storage.files import Location
from dist_iova.store.folder import Store
from dist_iova.training.job import TrainingJob
from dist_iova.training.planning.resolve import resolve_for_data
from dist_iova.training.transfer.resume import resumed_config, resumed_warm_start
from dist_iova.training.transfer.warm_start import leakage_warning, shortened, warm_config, warm_origin


@dataclass(frozen=True)
class TrainingRequest:
    store: Store
    out: Location
    changes: Mapping[str, Any]  # to the default settings, as dotted keys
    resume: bool = False
    warm_start: Location | None = None
    refit: bool | None = None  # None is yes, but for a resumed run, which keeps its own choice
    unfinished: bool = False  # whether the run to start from may be

    def resolve(self) -> TrainingJob:
        """Settle all that does not depend on the workers' machines."""
        store, out, warm = self.store, self.out.resolve(), self.warm_start and self.warm_start.resolve()
        earlier = RunFolder.found_at(out) if self.resume else None
        refit = self.refit if self.refit is not None else earlier is None or earlier.data.refit
        if earlier:
            given, warm = resumed_config(earlier, store, self.changes), resumed_warm_start(earlier, warm)
        elif warm:
            start = RunFolder.open(warm).require_finished(self.unfinished, with_refit=False)
            given = warm_config(start, store, self.changes)
        else:
            given = models.configure(self.changes)

        if earlier and RunFolder.checkpointed_at(out):
            origin = earlier.origin._replace(lineage=earlier.lineage.model_copy(update={"refit": refit}))
        else:
            origin = warm_origin(RunFolder.open(warm), store, refit) if warm else Origin(Lineage(refit=refit))
        summary = origin.training_view(store).summary
        config = resolve_for_data(given, summary)
        if warm:
            config = shortened(given, config, summary)
        return TrainingJob(store, out, StoredConfig.of(config), summary, origin, warm, leakage_warning(origin, store))

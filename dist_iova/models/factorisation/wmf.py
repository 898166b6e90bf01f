"""WMF, or iALS (Hu, Koren and Volinsky, 2008), in the form of Rendle, Krichene, Zhang and Koren (2022)."""

from typing import ClassVar, Self

from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from dist_iova.config import Auto, Statistics
from dist_iova.models.factorisation.alternating import Alternating, AlternatingSettings
from dist_iova.models.search_space import Space, log_uniform


class WmfSettings(AlternatingSettings):
    factors: PositiveInt = 64
    penalty: PositiveFloat = 0.01  # λ, for each unit of a row's weight
    unobserved_weight: PositiveFloat | Auto = "auto"  # α₀

    def resolved(self, data: Statistics) -> Self:
        """Follow the published 0.3 on MovieLens-1M and 0.1 on MovieLens-20M."""
        return self.filled(unobserved_weight=1.6 * data.density**0.5)


class Wmf(Alternating):
    Settings = WmfSettings
    search_space: ClassVar[Space] = {
        "model.factors": log_uniform(32, 256),
        "model.penalty": log_uniform(1e-3, 0.2),
        "model.unobserved_weight": log_uniform(5e-3, 1),
    }
    settings: WmfSettings

    @property
    def unobserved_weight(self) -> float:
        return float(self.settings.unobserved_weight)

    def ridge(self, lengths: Tensor, others: int) -> Tensor:
        return self.settings.penalty * (lengths + self.unobserved_weight * others)

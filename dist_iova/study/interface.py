from dist_iova.reporting.api import report as report
from dist_iova.study.api import compare as compare
from dist_iova.study.api import tune as tune

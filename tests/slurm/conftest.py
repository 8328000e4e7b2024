import os

import pytest

from tests.support.slurm import running_cluster, why_no_slurm


@pytest.fixture(scope="package")
def cluster():
    if reason := why_no_slurm():
        (pytest.fail if os.environ.get("UPSLOPE_REQUIRE_SLURM") else pytest.skip)(f"no Slurm: {reason}")
    with running_cluster() as started:
        yield started

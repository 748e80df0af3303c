import pytest

from tests.clouds.rigs import rig_for


def _rig(*clouds):
    @pytest.fixture(params=clouds)
    def fixture(request, tmp_path):
        with rig_for(request.param, tmp_path) as rig:
            yield rig

    return fixture


rig, real, aws, gcp = _rig("simulated", "aws", "gcp"), _rig("aws", "gcp"), _rig("aws"), _rig("gcp")

"""`earmark catalog`, and the catalogue's way into a plan."""

import json

import pytest
import yaml

from tests import builders as b
from tests.driving import as_list, earmark

pytestmark = pytest.mark.clouds


def test_saved_prices_are_used_by_plan(real, tmp_path):
    cloud, price, spot = ("aws", 0.8048, "0.4") if real.provider == "EKS" else ("gcp", 0.853624, "0.312")
    saved = earmark("catalog", "--cloud", cloud, "--region", real.region, real.machine).stdout
    (listed,) = yaml.safe_load_all(saved)
    assert (listed["spec"]["spotPrice"], listed["spec"]["labels"]["karpenter.k8s.aws/instance-gpu-name"]) == (
        spot,
        "l4",
    )
    (tmp_path / "prices.yaml").write_text(saved)
    fleet = as_list(
        b.inference_class(provider=real.provider, instance_type=real.machine),
        b.cluster("east", b.pool(), source=real.provider, region=real.region),
        b.deployment(),
    )
    planned = earmark("plan", "-f", tmp_path / "prices.yaml", "-f", "-", "-o", "json", input=fleet)
    assert json.loads(planned.stdout)["addedHourlyCost"] == price


async def test_a_price_that_is_missing_or_partly_known_is_unknown(real):
    catalogue = await real.cloud.catalogue(real.region)
    assert catalogue["p6-b300.48xlarge" if real.provider == "EKS" else "a4-highgpu-8g"].price is None
    real.server.calls.clear()
    assert await real.cloud.catalogue(real.region) == catalogue
    assert real.server.calls == []


def test_a_type_that_does_not_exist_is_bad_input(aws):
    run = earmark("catalog", "--cloud", "aws", "--region", aws.region, "q9*", check=False)
    assert (run.returncode, run.stdout) == (2, "")
    assert "no instance type in us-east-1 matches 'q9*'" in run.stderr

import pytest

import harness
from harness.integrations.versions import require_tested


def test_what_is_no_trainer_is_refused(tmp_path):
    class Trainer:
        pass

    with pytest.raises(harness.InputError, match=r"not a Trainer\. For a loop of your own, use harness\.Run"):
        harness.attach(Trainer(), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_option_that_run_lacks_is_refused_by_name(tmp_path):
    with pytest.raises(harness.InputError, match=r"no option every_step\. Its options are: seed, recipe, every_steps"):
        harness.attach(object(), tmp_path / "run", every_step=3)


@pytest.mark.parametrize("version", ["2.4.9", "2.7.0rc1", "3.5.0", "2.10.0", "unknown"])
def test_a_version_outside_the_tested_range_is_refused_with_a_remedy(version):
    require_tested("lightning", "2.6.6.post0", (2, 5), (2, 6))
    with pytest.raises(harness.InputError, match=rf"2.5 to 2.6, and this is {version}.*'lightning>=2.5,<2.7'"):
        require_tested("lightning", version, (2, 5), (2, 6))

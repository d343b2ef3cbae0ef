from types import SimpleNamespace

from harness.evidence import code_diff


def test_a_changed_version_is_named_before_the_packages_that_came_or_went():
    then = SimpleNamespace(packages=lambda: {"absl": "1", "numpy": "2", "timm": "1.0"})
    now = SimpleNamespace(packages=lambda: {"numpy": "2", "rich": "14", "timm": "1.1"})
    assert [one.key for one in code_diff.packages(then, now)] == ["timm", "absl", "rich"]

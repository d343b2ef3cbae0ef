from support import (
    harness,
    rows,
    status,
)


def test_eval_gives_the_scores_that_training_logged(straight):
    run = straight("trainer.ema=0.9")
    scores = harness("eval", run, "--json").json
    assert scores == {"step": 21, **{key: value for key, value in rows(run)[-1].items() if key.startswith("val")}}
    assert harness("eval", run, "--best", "--json").json["step"] == status(run)["best"]["step"]

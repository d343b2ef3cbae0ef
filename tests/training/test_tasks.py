import torch

from harness.training.tasks import Classify


def test_classify_takes_numpys_dtypes_and_does_not_score_padding():
    model, inputs = torch.nn.Linear(2, 2), torch.eye(2, dtype=torch.float64)
    model.load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
    assert Classify().evaluate(model, (inputs, torch.tensor([0.0, -100.0])))["accuracy"].tolist() == [True]

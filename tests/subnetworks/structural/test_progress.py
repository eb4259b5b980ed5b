import pytest

import compolens as cl
from compolens.subnetworks.structural import progress

from cases import tokens, transformer


def batch(seed):
    answers = {"correct": tokens(seed, (4,)), "incorrect": tokens(seed + 1, (4,))}
    return {"input_ids": tokens(seed), "counterfactual": tokens(seed + 50)} | answers


class Run:
    def __init__(self):
        self.model = transformer()
        self.model.transformer.ln_f.register_forward_hook(self.count)

    def count(self, *_):
        self.passes += 1
        if self.passes == self.stop:
            raise KeyboardInterrupt

    def __call__(self, stop=None, first=0, **options):
        self.passes, self.stop = 0, stop
        subroutines = {
            name: cl.Subroutine(
                [batch(start + n) for n in range(6)], [batch(20)], [batch(start + 9)]
            )
            for name, start in {"a": first, "b": 30}.items()
        }
        options = {"method": "attribution", "density": 0.2, "seeds": 2, "progress": False} | options
        return cl.structural_test(self.model, subroutines, **options)


@pytest.mark.parametrize("ablation", ["counterfactual", "mean"])
@pytest.mark.parametrize("killed", [False, True])
def test_a_test_on_ranked_units_resumes_to_the_same_result(ablation, killed, tmp_path, monkeypatch):
    run = Run()
    expected, whole = run(ablation=ablation), run.passes
    with monkeypatch.context() as patch:
        if killed:  # nothing runs after the last save that was due
            patch.setattr(progress, "_SECONDS", -1)
            patch.setattr(progress, "_SHARE", -1)
            patch.setattr(progress.Progress, "kept", lambda _: pytest.MonkeyPatch.context())
        with pytest.raises(KeyboardInterrupt):
            run(whole - 2, ablation=ablation, checkpoint=tmp_path)
    resumed = run(ablation=ablation, checkpoint=tmp_path)
    assert run.passes < whole / 2
    assert resumed.to_frame().equals(expected.to_frame())
    assert resumed.subnetworks == expected.subnetworks


@pytest.mark.parametrize(
    "change",
    [
        {"first": 1},
        {"steps": 2},
        {"positions": -1},
        {"ablation": "zero"},
        {"loss": cl.losses.next_token},
        {"score": lambda model, batch: cl.metrics.logit_diff(model, batch).sigmoid()},
    ],
)
def test_the_checkpoint_of_another_run_is_refused(change, tmp_path):
    (run := Run())(checkpoint=tmp_path)
    with pytest.raises(ValueError, match="from another run"):
        run(checkpoint=tmp_path, **change)


@pytest.mark.parametrize("option", [{"accumulate": 2}, {"memory_budget": 1e9}])
def test_the_settings_of_training_are_refused(option):
    with pytest.raises(ValueError, match="trains no mask"):
        Run()(**option)

from torch import nn

from epifuse._fuse import meanwhile


def block():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh())


def test_blocks_are_chosen_again_only_when_the_model_changes(monkeypatch):
    model, choices, blocks_in = nn.ModuleList([block(), block()]), [], meanwhile.blocks_in
    monkeypatch.setattr(meanwhile, "blocks_in", lambda each: choices.append(each) or blocks_in(each))

    def fused_blocks():
        with meanwhile.fused_meanwhile(model) as fused:
            assert all(type(each) is not nn.Sequential for each in model)
            return fused.blocks

    assert fused_blocks() == fused_blocks() == list(model)
    model[1] = block()
    assert (fused_blocks(), len(choices)) == (list(model), 1)
    model.append(block())
    assert (fused_blocks(), len(choices)) == (list(model), 2)
    assert all(type(each) is nn.Sequential for each in model)

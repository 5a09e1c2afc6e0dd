from fl_app.server.stopping import Stop, Stopping


def verdicts(rule, scores):
    return [rule.judge(number, *score) for number, score in enumerate(scores)]


def test_either_target_stops():
    scores = [(0.4, 1.0), (0.5, 0.2)]
    assert verdicts(Stopping(target_accuracy=0.5), scores) == [None, Stop.TARGET]
    assert verdicts(Stopping(target_loss=0.2), scores) == [None, Stop.TARGET]
    assert verdicts(Stopping(), [*scores, (1.0, 0.0)]) == [None] * 3


def test_a_new_best_restores_patience():
    scores = [(accuracy, 1.0) for accuracy in (0.5, 0.4, 0.4, 0.6, 0.6, 0.5, 0.6)]
    assert verdicts(Stopping(patience=2), scores) == [None] * 6 + [Stop.PATIENCE]


def test_a_loss_of_nan_reaches_no_target():
    assert Stopping(target_loss=0.1).judge(1, 0.1, float("nan")) is None

"""PPO and its relatives on tiny models, assembled without the pipeline."""

from dataclasses import dataclass, field

from rlhf_core.data.splits import SplitPrompt
from rlhf_core.evaluation.gold import Examiner
from rlhf_core.evaluation.settings import GuardSettings
from rlhf_core.policy.algorithms import make_objective
from rlhf_core.policy.rollout import Anchors, RolloutSource
from rlhf_core.policy.settings import OptimizeSettings
from rlhf_core.policy.validation import Validator
from tests import tiny

ROWS = [SplitPrompt(text, side="train", family=text, in_pool=True) for text in [*tiny.prompts(40), "a", "the film"]]
NO_GUARDS = GuardSettings(**dict.fromkeys(GuardSettings.model_fields))


@dataclass
class Scoring:
    function: object = lambda text: float(text.split().count("good"))
    requests: list = field(default_factory=list)

    def score(self, requests):
        self.requests += requests
        return [self.function(text) for request in requests for text in request.responses]


def make_ppo(architecture="gpt2", *, hardware=None, reward=None, chat=False, **options):
    settings = OptimizeSettings(**{"steps": 6, "batch_size": 16, "max_new_tokens": 8, "learning_rate": 3e-3} | options)
    shared = {"hardware": hardware, "chat": chat, "max_new_tokens": settings.max_new_tokens}
    policy = tiny.policy(architecture, trainable=not settings.lora, temperature=settings.temperature, **shared)
    original = settings.lora and policy.adapt(settings.lora, seed=0)
    original = original or tiny.policy(architecture, temperature=settings.temperature, **shared)
    source = RolloutSource(policy, Anchors(original, original), reward or Scoring(), ROWS, settings, seed=0)
    return make_objective(source)


def make_validator(ppo, gold=None, every=2, patience=9, guards=NO_GUARDS):
    original = ppo.source.anchors.original
    examiner = Examiner(ROWS, gold or Scoring(), original, guards)
    return Validator(examiner, ppo.source.reward, original, every, patience, seed=0)

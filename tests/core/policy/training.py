"""PPO and its relatives on tiny models, assembled without the pipeline."""

from dataclasses import dataclass, field

from rlhf_core.data.records import Comparison, Response, Vote
from rlhf_core.data.splits.sides import SplitPrompt
from rlhf_core.evaluation.gold import GoldEvaluator
from rlhf_core.evaluation.settings import GuardSettings
from rlhf_core.policy.algorithms import make_objective
from rlhf_core.policy.algorithms.dpo.step import DPO
from rlhf_core.policy.algorithms.sft import SFT
from rlhf_core.policy.objective import OfflineSource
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


def make_ppo(architecture="gpt2", *, hardware=None, reward=None, chat=False, seed=0, **options):
    settings = OptimizeSettings(**{"steps": 6, "batch_size": 16, "max_new_tokens": 8, "learning_rate": 3e-3} | options)
    shared = {"hardware": hardware, "chat": chat, "max_new_tokens": settings.max_new_tokens}
    policy = tiny.policy(architecture, trainable=not settings.lora, temperature=settings.temperature, **shared)
    original = settings.lora and policy.adapt(settings.lora, seed=0)
    original = original or tiny.policy(architecture, temperature=settings.temperature, **shared)
    source = RolloutSource(policy, Anchors(original, original), reward or Scoring(), ROWS, settings, seed=seed)
    return make_objective(source)


def make_validator(ppo, gold=None, every=2, patience=9, guards=NO_GUARDS):
    original = ppo.source.anchors.original
    evaluator = GoldEvaluator(ROWS, gold or Scoring(), original, guards)
    return Validator(evaluator, ppo.source.reward, original, every, patience, seed=0)


def votes(count):
    """Of uneven lengths."""
    return [
        Comparison(prompt, (Response(" good" * (1 + index % 3)), Response(" bad so")), (Vote((0, 1)),))
        for index, prompt in enumerate(tiny.prompts(count))
    ]


def make_dpo(architecture="gpt2", *, hardware=None, **options):
    settings = OptimizeSettings(**{"algorithm": "dpo", "batch_size": 14, "learning_rate": 3e-3} | options)
    policy, reference = (tiny.policy(architecture, hardware=hardware, trainable=flag) for flag in (True, False))
    return DPO(OfflineSource(policy, reference, votes(30), settings, seed=0))


def make_sft(architecture="gpt2", *, hardware=None, **options):
    settings = OptimizeSettings(**{"batch_size": 7, "learning_rate": 3e-3} | options)
    policy = tiny.policy(architecture, hardware=hardware, trainable=True)
    return SFT(policy, settings, 0, [policy.exchange(vote.prompt, vote.texts[0]) for vote in votes(30)])

"""An export in a real Ollama, beside transformers. `make ollama-check` does this with SmolLM2-135M-Instruct.

Ollama runs in a network that has only loopback, with a home of its own, so this file starts itself again in there.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

from tests import ROOT
from tests.servers import ISOLATED, PROGRAMS, answers, eventually, running

ADDRESS = "127.0.0.1:11434"
TURNS = [
    {"role": "user", "content": "I'm in Zürich (it's 2025).\n\nWhat's 12345 + 6?"},
    {"role": "assistant", "content": 'It\'s "12,351".\n\n1. Add 6.\n2. Done!'},
    {"role": "user", "content": "Thanks! What is the capital of France?"},
]
CHATS = [TURNS, [{"role": "system", "content": "Answer {{ briefly }}."}, *TURNS], TURNS[-1:]]


def ask_ollama(folders, *, then=()):
    """For each export and chat: Ollama's prompt, its tokens and its reply. `then` is a command to run beside it."""
    command = [*ISOLATED, sys.executable, "-m", "tests.operations.ollama", json.dumps([folders, then], default=str)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=ROOT).stdout)


def _inside(folders, then):
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | {"HOME": home, "OLLAMA_NO_CLOUD": "1", "OLLAMA_HOST": ADDRESS}
        client = httpx.Client(base_url=f"http://{ADDRESS}/api", timeout=600, trust_env=False)

        def post(route, **body):
            reply = client.post(route, json={"model": "exported", "stream": False, **body})
            assert reply.is_success, reply.text
            return reply.json()

        def answered(chat):
            prompt = post("chat", messages=chat, _debug_render_only=True)["_debug_info"]["rendered_template"]
            reply = post("chat", messages=chat)
            # Only `generate` gives tokens back. With this template it takes the prompt as it is.
            tokens = post("generate", prompt=prompt, template="{{ .Prompt }}", options={"num_predict": 1})["context"]
            count = reply["prompt_eval_count"]
            return {
                "prompt": prompt,
                "tokens": tokens[:count],
                "reply": reply["message"]["content"],
                "ending": reply["done_reason"],
            }

        with running(Path(home, "log"), ["ollama", "serve"], env=environment):
            eventually(lambda: answers(f"http://{ADDRESS}/api/version"))
            results = []
            for folder in folders:
                made = subprocess.run(
                    ["ollama", "create", "exported"], cwd=folder, env=environment, capture_output=True
                )
                assert made.returncode == 0, made.stderr[-500:]
                results.append([answered(chat) for chat in CHATS])
            if then:
                subprocess.run(then, check=True, stdout=sys.stderr)
        print(json.dumps(results))


def ask_transformers(folder):
    """The same, of plain transformers."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    results = []
    for chat in CHATS:
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = inputs["input_ids"][0].tolist()
        written = model.generate(**inputs)[0, len(tokens) :].tolist()
        has_stopped = written[-1] in model.generation_config.eos_token_id
        reply = tokenizer.decode(written, skip_special_tokens=True)
        results.append(
            {
                "prompt": tokenizer.decode(tokens),
                "tokens": tokens,
                "reply": reply,
                "ending": "stop" if has_stopped else "length",
            }
        )
    return results


def main(folder):
    """Train SmolLM2 for a step, export it, and then have its round's judge compare Ollama's answers with its own."""
    recipe = ["chat", "--workspace", folder / "workspace", "--set", "policy.serving.max_new_tokens=200"]
    sizes = {"optimize": "{steps: 1, max_new_tokens: 16, algorithm: grpo}", "collect": "null"}
    judge = f"{{kind: function, function: '{ROOT}/flows/recipes/chat_judge.py:score'}}"
    sizes |= {
        "reward": f"{{judge: {judge}}}",
        "gold": f"{{judge: {judge}, prompts: 8, validation_prompts: 4, best_of: null}}",
    }
    recipe += [word for key, value in sizes.items() for word in ("--set", f"{key}={value}")]
    rlhf = PROGRAMS / "rlhf"
    subprocess.run([rlhf, "optimize", *recipe], check=True)
    subprocess.run(
        [rlhf, "export", "chat/policy@latest", folder / "export", "--format", "ollama", *recipe[1:3]], check=True
    )
    (folder / "ollama.yaml").write_text(f"{{base_url: 'http://{ADDRESS}/v1', model: exported, temperature: 0}}")
    compare = ["env", "HF_HUB_OFFLINE=1", rlhf, "compare", "chat/policy@latest", folder / "ollama.yaml"]
    compare += ["--recipe", *recipe]
    (theirs,) = ask_ollama([folder / "export"], then=compare)
    for ollama, plain in zip(theirs, ask_transformers(folder / "export"), strict=True):
        print(f"\n{len(plain['tokens'])} prompt tokens\nOllama: {ollama['reply']}\ntransformers: {plain['reply']}")
        assert (ollama["tokens"], ollama["ending"]) == (plain["tokens"], "stop")


if __name__ == "__main__":
    if sys.argv[1:]:
        _inside(*json.loads(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(Path(temporary))

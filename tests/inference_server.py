"""Stand-ins for vLLM 0.35 and SGLang 1.0.1, which answer from a real transformers model.

Their routes, fields and defaults follow the servers' source. Unlike the servers, they refuse a field that they do not
know, so that a misspelt one cannot pass.

    python -m tests.inference_server vllm MODEL_FOLDER PORT
"""

import json
import sys
import threading
import time
from contextlib import contextmanager
from copy import deepcopy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers as hf
from safetensors.torch import load_file


class Refusal(Exception):
    pass


class Engine:
    """`faults` holds the ways in which it is to misbehave."""

    def __init__(self, folder):
        self.model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.tokenizer = hf.AutoTokenizer.from_pretrained(folder)
        self.adapters = {}
        self.faults = set()
        self.calls = []
        self.key = None

    @torch.no_grad()
    def sample(self, prompt, adapter, temperature, seed, limit, stops, top_k, top_p, penalty=1):
        if adapter and adapter not in self.adapters:
            raise Refusal(404, f"The model `{adapter}` does not exist.")
        model = self.adapters[adapter] if adapter else self.model
        random = torch.Generator().manual_seed(seed)
        tokens, log_probs = [], []
        while len(tokens) < limit and not (tokens and tokens[-1] in stops):
            raw = model(torch.tensor([prompt + tokens])).logits[0, -1]
            if "other positions" in self.faults and len(prompt) > 1:
                raw = 3 * raw.roll(1)
            seen = torch.tensor([prompt + tokens])
            logits = hf.RepetitionPenaltyLogitsProcessor(float(penalty))(seen, raw[None])[0] / (temperature or 1)
            top_k = 2 if "forces top-k" in self.faults and temperature else top_k
            if 0 < top_k < len(logits):
                logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf)
            logits = hf.TopPLogitsWarper(top_p)(seen, logits[None])[0]
            drawn = torch.multinomial(logits.softmax(-1), 1, generator=random) if temperature else logits.argmax()
            tokens.append(int(drawn))
            log_probs.append(float((raw if "raw log-probs" in self.faults else logits).log_softmax(-1)[tokens[-1]]))
        if "short context" in self.faults:
            return tokens[:1], log_probs[:1]
        return tokens, log_probs

    def load_weights(self, path):
        if "ignores weights" not in self.faults:
            result = self.model.load_state_dict(load_file(f"{path}/model.safetensors"), strict=False)
            assert not result.unexpected_keys

    def load_adapter(self, lora_name, lora_path):
        from peft import PeftModel

        if lora_name in self.adapters:
            raise Refusal(400, f"The lora adapter '{lora_name}' has already been loaded.")
        self.adapters[lora_name] = PeftModel.from_pretrained(deepcopy(self.model), lora_path).eval()

    def unload_adapter(self, lora_name):
        if self.adapters.pop(lora_name, None) is None:
            raise Refusal(404, f"The lora adapter '{lora_name}' cannot be found.")

    def tokenize(self, prompt, add_special_tokens=True):
        tokens = self.tokenizer(prompt, add_special_tokens=add_special_tokens)["input_ids"]
        return {"tokens": tokens[::-1] if "other tokenizer" in self.faults else tokens}


def require_neutral(min_p=0.1, frequency_penalty=0.1, presence_penalty=0.1, n=2):
    """The defaults stand for those that a server takes from its options or its model."""
    assert (min_p, frequency_penalty, presence_penalty, n) == (0, 0, 0, 1)


def vllm_routes(engine):
    def completions(
        prompt,
        model=None,
        temperature=1.0,
        max_tokens=16,
        seed=0,
        stop_token_ids=(),
        ignore_eos=False,
        top_k=20,
        top_p=0.8,
        repetition_penalty=1.1,
        watermarking=True,
        logprobs=None,
        return_token_ids=False,
        **others,
    ):
        require_neutral(**others)
        assert not watermarking
        stops = [*stop_token_ids, *([] if ignore_eos else [engine.tokenizer.eos_token_id])]
        tokens, log_probs = engine.sample(
            prompt, model, temperature, seed, max_tokens, stops, top_k, top_p, repetition_penalty
        )
        choice = {
            "finish_reason": "abort" if "aborts" in engine.faults else "stop" if tokens[-1] in stops else "length",
            "token_ids": tokens if return_token_ids else None,
            "logprobs": None if logprobs is None else {"token_logprobs": log_probs},
        }
        return {"choices": [choice]}

    def collective_rpc(method, kwargs):
        assert method == "reload_weights"
        engine.load_weights(kwargs["weights_path"])
        return {"results": [None]}

    return {
        "/v1/completions": completions,
        "/collective_rpc": collective_rpc,
        "/reset_prefix_cache": lambda: {"success": "busy" not in engine.faults},
        "/v1/load_lora_adapter": engine.load_adapter,
        "/v1/unload_lora_adapter": engine.unload_adapter,
    }


def sglang_routes(engine):
    def sample(prompt, adapter, temperature, max_new_tokens, sampling_seed, stop_token_ids, ignore_eos, top_k, **rest):
        top_p = rest.pop("top_p", 0.8)
        assert rest.pop("repetition_penalty", 1.1) == 1
        require_neutral(**rest)
        stops = [] if ignore_eos else [*stop_token_ids, engine.tokenizer.eos_token_id]
        tokens, log_probs = engine.sample(
            prompt, adapter, temperature, sampling_seed, max_new_tokens, stops, top_k, top_p
        )
        return {
            "finish_reason": {"type": "stop" if tokens[-1] in stops else "length"},
            "output_token_logprobs": [
                [log_prob, token, None] for log_prob, token in zip(log_probs, tokens, strict=True)
            ],
        }

    def generate(input_ids, sampling_params, return_logprob, lora_path=None):
        assert return_logprob
        return {"meta_info": sample(input_ids, lora_path, **sampling_params)}

    defaults = {"top_p": 0.8}
    return {
        "/generate": generate,
        "/model_info": lambda: {"preferred_sampling_params": defaults | dict.fromkeys(engine.faults & {"logit_bias"})},
        "/update_weights_from_disk": lambda model_path, flush_cache: engine.load_weights(model_path),
        "/load_lora_adapter": engine.load_adapter,
        "/unload_lora_adapter": engine.unload_adapter,
    }


class Listener(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def serving(kind, folder, port=0):
    """Yields the engine, with its address as `url`."""
    engine = Engine(folder)
    routes = {"/health": dict, "/tokenize": engine.tokenize}
    routes |= {"vllm": vllm_routes, "sglang": sglang_routes}[kind](engine)
    one_at_a_time = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            engine.calls.append(self.path)
            if "hangs" in engine.faults:
                time.sleep(1)
            if engine.faults & {"hangs", "dies"}:
                return
            try:
                if self.path not in routes:
                    raise Refusal(404, "Not Found")
                if engine.key and self.headers["Authorization"] != f"Bearer {engine.key}":
                    raise Refusal(401, "Unauthorized")
                with one_at_a_time:
                    status, reply = 200, routes[self.path](**body)
            except Refusal as refusal:
                status, reply = refusal.args
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST

        def log_message(self, *arguments):
            pass

    with Listener(("127.0.0.1", port), Handler) as listener:
        engine.url = f"http://127.0.0.1:{listener.server_port}"
        threading.Thread(target=listener.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield engine
        finally:
            listener.shutdown()


if __name__ == "__main__":
    torch.set_num_threads(1)
    with serving(sys.argv[1], sys.argv[2], int(sys.argv[3])):
        threading.Event().wait()

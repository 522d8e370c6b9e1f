"""Fine-tune SmolLM2 on Python's language reference, with and without `accel.optimize`, and set the losses side by side.

It needs a GPU and `transformers`, and downloads the model.
"""

import copy
from pydoc_data.topics import topics

import torch
import transformers

import accel

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, BATCH, LENGTH, STRETCH = 200, 8, 512, 20


def losses(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    optimizer = torch.optim.AdamW(model.train().parameters(), 3e-4, fused=True)
    starts = torch.randint(len(tokens) - LENGTH, (STEPS, BATCH, 1), generator=torch.Generator().manual_seed(0))
    found = []
    for ids in tokens[starts + torch.arange(LENGTH)].cuda():
        found.append(loss := model(input_ids=ids, labels=ids).loss)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(found).detach().cpu()


def nudged(model: torch.nn.Module) -> torch.nn.Module:
    """A copy in which one 16-bit weight in a thousand has its last bit flipped."""
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data.view(torch.int16).bitwise_xor_(torch.rand(weight.shape, device=weight.device) < 1e-3)
    return model


def compare(model: torch.nn.Module, tokens: torch.Tensor) -> None:
    """Training enlarges any small difference. A plain run from nudged weights shows how far that moves the curve."""
    print(accel.optimize(optimized := copy.deepcopy(model)))
    curves = {"plain, nudged": losses(nudged(model), tokens)}
    curves |= {"optimised": losses(optimized, tokens), "plain": losses(model, tokens)}
    for name, curve in curves.items():
        means = " ".join(f"{each:.3f}" for each in curve.view(-1, STRETCH).mean(1))
        print(f"{name:18} {means}; at most {(curve - curves['plain']).abs().max():.3f} from plain at any step")


def text_tokens() -> torch.Tensor:
    return torch.tensor(transformers.AutoTokenizer.from_pretrained(NAME)("\n".join(topics.values()))["input_ids"])


if __name__ == "__main__":
    compare(transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16).cuda(), text_tokens())

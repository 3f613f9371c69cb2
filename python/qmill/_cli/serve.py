"""`qmill serve`: answers HTTP requests."""

import argparse
import dataclasses
import gc
import logging
import os
import resource
import sys
from pathlib import Path
from typing import Any

from qmill._cli.arguments import PENALTY_WINDOW
from qmill._cli.flags import UsageError
from qmill._cli.prompts import template_args
from qmill._cli.terminal import describe, find_model, load
from qmill._engine import Sampling
from qmill._native import resolve_devices
from qmill._printable import printable
from qmill._server import Access, Served, Server, bind, resolve
from qmill._server.defaults import default_sampling
from qmill._server.log import log
from qmill._text import load_tokenizer
from qmill._text.files import read_text

_KEY_VARIABLES = ("QMILL_API_KEY", "LLAMA_API_KEY", "VLLM_API_KEY")
_SWITCH_SECONDS = 0.0005
"""How long a thread that renders a template keeps the GIL from the streams and from masks."""


def main(args: argparse.Namespace) -> None:
    address = resolve(args.host)
    access = _access(args, exposed=not address.is_loopback)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    log.setLevel(logging.WARNING if args.quiet else logging.INFO)
    with bind(address, args.port) as listener:
        served = _load(args)
        server = Server(served, access, args.max_queue, args.shutdown_timeout)
        _tune_process()
        host = address if address.version == 4 else f"[{address}]"
        url = f"http://{host}:{listener.getsockname()[1]}"
        greeting = f"serving {printable(served.name)} at {url}" + " with a key" * bool(access.keys)
        try:
            server.run_on(listener, ready=lambda: log.warning("%s", greeting))
        finally:
            served.engine.close()


def _access(args: argparse.Namespace, exposed: bool) -> Access:
    keys = _keys(args)
    if exposed and not keys and not args.no_api_key:
        raise UsageError(
            f"other machines can reach --host {args.host}, so set a key with QMILL_API_KEY or"
            " --api-key, or let anyone in with --no-api-key"
        )
    origins = [origin.lower().rstrip("/") for origin in args.origins or ()]
    return Access(keys, origins, [host.lower() for host in args.hosts or ()], exposed)


def _keys(args: argparse.Namespace) -> list[str]:
    """A source that is named must hold a key, since it may be a variable that was never set."""
    sources = {}
    if args.api_keys is not None:
        sources["--api-key"] = args.api_keys
    if args.key_file is not None:
        lines = read_text(args.key_file).splitlines()
        sources[str(args.key_file)] = [line for line in lines if not line.startswith("#")]
    if not sources:
        sources = {
            name: os.environ[name].split(",") for name in _KEY_VARIABLES if name in os.environ
        }
    for source, keys in sources.items():
        if not "".join(keys).strip():
            raise UsageError(f"{source} holds no key")
    return [key.strip() for keys in sources.values() for key in keys if key.strip()]


def _load(args: argparse.Namespace) -> Served:
    """Does first what is quick, so that a mistake shows before the weights load."""
    path = find_model(args)
    tokenizer = load_tokenizer(path)
    sampling, sources = default_sampling(path, _sampling_flags(args))
    # The host's memory is shared with the rest of the machine.
    on_gpu = resolve_devices(args.load.device)[0] != "cpu"
    engine = load(path, dataclasses.replace(args.load, fill_memory=on_gpu))
    name = args.alias or (_name_of(Path(args.model)) if Path(args.model).exists() else args.model)
    max_tokens = None if args.n_predict < 0 else args.n_predict
    served = Served(name, engine, tokenizer, sampling, template_args(args), max_tokens)
    served.chat.warm_up()
    log.info("%s", describe(engine))
    log.info("%d requests at once share %d tokens of cache", engine.sequences, engine.cache_tokens)
    log.info("sampling: %s", sources)
    if tokenizer.chat_template is None:
        log.warning("the model has no chat template, so only /v1/completions can run it")
    else:
        log.info("format of tool calls: %s", served.chat.format_name)
    return served


def _sampling_flags(args: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(args, name) for name in vars(Sampling())}
    flags = {name: value for name, value in values.items() if value is not None}
    if "logit_bias" in flags:
        flags["logit_bias"] = dict(flags["logit_bias"])
    if any(name.endswith("_penalty") for name in flags):
        flags.setdefault("penalty_window", PENALTY_WINDOW)
    return flags


def _name_of(path: Path) -> str:
    """Clients see it, so it leaves out where the file lies."""
    return os.fsencode(Path(os.path.normpath(path.absolute())).name).decode(errors="replace")


def _tune_process() -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # A full collection then skips the modules and the vocabulary.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Often 1024 before.

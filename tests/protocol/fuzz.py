"""`make fuzz`: atheris on the checks of properties.py. Arguments go to libFuzzer.

An input that fails is saved in results/fuzz/; name that file as the argument to replay it.
"""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["gateway"]):
    from tests.protocol import properties

RESULTS = Path("results/fuzz")


def stream(data):
    properties.chunking_changes_nothing(data[8:], data[1:8], sum(data[:1]))


def header(data):
    sent, _, argument = data.partition(b"|")
    sent = sent.decode(errors="surrogateescape")
    properties.header_survives_the_wire(sent)
    try:
        argument = properties.strict_loads(argument)
    except (ValueError, RecursionError):
        argument = sent
    properties.any_header_is_read_or_refused(sent, argument)


def sealed_id(data):
    insert = data[2:].decode(errors="surrogateescape")
    properties.only_the_sealed_id_opens(data, sum(data[:1]), insert, sum(data[1:2]) % 4)


# An input's first byte picks its check. Coverage cannot see into msgspec, so the seeds show it the syntax.
CHECKS = [
    (
        stream,
        b"\x20\x01\x02\x08\x09\x15\x16\x17\xef\xbb\xbfid: 1\rretry: 5\nevent: a\r\ndata: b\ndata\n:\n\n",
    ),
    (
        properties.envelope_agrees_with_json,
        rb'{"jsonrpc":"2.0","id":1,"method":"a","params":{"b":[1e9,"\""]}}',
    ),
    (
        properties.envelope_agrees_with_json,
        rb'[{"id":"\ud83d\ude00","result":{"a":{"\u00e9":-0.5,"b":null}}}]',
    ),
    (
        properties.envelope_agrees_with_json,
        rb'{"error":{"code":-1,"message":"\ud83d","data":true},"params":{}}',
    ),
    (header, b"=?base64?MS4w?=|1e0"),
    (sealed_id, b"\x10\x01A="),
]


def check(data):
    if data:
        CHECKS[data[0] % len(CHECKS)][0](data[1:])


def main():
    corpus = RESULTS / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, (_, seed) in enumerate(CHECKS):
        (corpus / f"seed-{number}").write_bytes(bytes([number]) + seed)
    flags = ["-seed=1", "-max_total_time=600", "-timeout=20", f"-artifact_prefix={RESULTS}/", *sys.argv[1:]]
    replays = any(not flag.startswith("-") for flag in flags)
    atheris.Setup([sys.argv[0], *flags, *([] if replays else [str(corpus)])], check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()

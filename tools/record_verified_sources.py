"""Adds the installed mmseg and mmdet to the verified releases, whose classes are accelerated.

Run `make test test-sweeps` on that stack afterwards: those tests are the verification.
"""

import json

from mmloss_ext.acceleration import list_replacement_specs
from mmloss_ext.integration.source_verification import DIGEST_FILE, compute_digest


def main() -> None:
    digests: dict[str, list[str]] = json.loads(DIGEST_FILE.read_text('utf-8'))
    for spec in list_replacement_specs():
        for code in spec.code, *spec.dependencies:
            digests[code.key] = sorted({*digests.get(code.key, ()), compute_digest(code)[0]})
    lines = (f'  {json.dumps(key)}: {json.dumps(digests[key])}' for key in sorted(digests))
    DIGEST_FILE.write_text('{\n' + ',\n'.join(lines) + '\n}\n', 'utf-8')


if __name__ == '__main__':
    main()

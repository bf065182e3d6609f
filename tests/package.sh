#!/usr/bin/env bash
# Installs the last commit outside the checkout, as a wheel built from its sdist and from a git URL, and runs each.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=$root/.venv/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

git clone --quiet "$root" source
"$python" -m build --outdir dist source >build.log || { cat build.log; exit 1; }

for source in dist/*.whl "git+file://$scratch/source"; do
    "$python" -m venv --clear --without-pip env
    # The dependencies are borrowed, which saves minutes. The checkout's own install is not seen through this.
    "$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))' >"$(echo env/lib/python*/site-packages)/borrowed.pth"
    env/bin/python -m pip install --quiet --no-deps --ignore-installed "$source"
    env/bin/python source/tests/installed.py
done

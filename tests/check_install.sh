#!/usr/bin/env bash
# Installs cpfast outside the checkout and without nvcc, as a wheel, as an sdist and from the last
# commit's git URL, and runs a small study with each. The dependencies are the current Python's.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export CUDACXX=/nonexistent/nvcc CPFAST_CUDA=AUTO
dependencies=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

python -m build --outdir "$work/dist" "$root" >"$work/build.log" || { cat "$work/build.log"; exit 1; }
cd "$work"
for source in dist/*.whl dist/*.tar.gz "git+file://$root"; do
  python -m venv --clear env
  echo "$dependencies" >"$(env/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/dependencies.pth"
  env/bin/python -m pip install --quiet --ignore-installed --no-deps "$source"
  env/bin/python -c 'import cpfast, sys; assert cpfast.__file__.startswith(sys.prefix); assert not cpfast.info()["cuda_built"]'
  env/bin/cpfast info --check >/dev/null
  rm -rf run
  env/bin/cpfast study --preset quick --out run --resolution 16 --train 16 --validation 40 \
    --calibration 20 --test 4 --cycles 2 --epochs-per-cycle 1 --dropout-samples 2 --quiet >/dev/null
  test -s run/report.html
  echo "$source: installs and runs the study"
done

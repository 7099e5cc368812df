# use_conda_package NAME [VERSION]: install a conda-forge package under .cache, once, and put it on PATH.
use_conda_package() {
  local directory=$PWD/.cache/conda-forge/$1${2:-}
  if [ ! -d "$directory" ]; then
    .venv/bin/python -c '
import asyncio, pathlib, sys
from store.embedded.installer import install_conda_package
asyncio.run(install_conda_package(sys.argv[1], pathlib.Path(sys.argv[2])))' "$1${2:+ $2.*}" "$directory"
  fi
  export PATH=$directory/bin:$PATH
}

# Sourced by the other scripts: goes to the checkout's root and enters a venv. They need x86-64 Debian 12, as root.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
TOOLS=${QKERNELS_TOOLS:-${TMPDIR:-/tmp}/qkernels-tools}  # kept between runs
PYTHON_VERSION=$(<.python-version)  # the newest for which the outside oracles have builds
LATEST_PYTHON_VERSION=3.15
SUITE_PACKAGES=(hypothesis ml_dtypes pytest)  # with NumPy, the least that the tests need

# enter_venv VERSION: activates a venv of that Python, with the latest tools to build and test the package.
enter_venv() {
  local venv=$TOOLS/venv-$1
  if [[ ! -e $venv/bin/pip || $("$venv/bin/python" -VV) != "$("python$1" -VV)" ]]; then
    "python$1" -m venv --clear "$venv"
  fi
  source "$venv/bin/activate"
  pip install --quiet --upgrade pip build setuptools Cython numpy "${SUITE_PACKAGES[@]}" pytest-xdist safetensors
}

# conda_environment FOLDER ARGUMENT...: creates it, unless an earlier run finished one with the same arguments.
conda_environment() {
  local folder=$1
  shift
  if [[ -e $folder/arguments && $(<"$folder/arguments") == "$*" ]]; then
    return
  fi
  rm -rf "$folder"
  micromamba create --quiet --yes --prefix "$folder" --channel conda-forge "$@"
  echo "$*" >"$folder/arguments"
}

apt_install() {
  dpkg -s "$@" >/dev/null 2>&1 || { apt-get -qq update && apt-get -qq install --yes --no-install-recommends "$@"; }
}

# The same files are built several times. The kernels include no header of Python's, so all versions share their
# objects, provided that CC and CFLAGS replace each Python's own.
apt_install ccache
export PATH=/usr/lib/ccache:$PATH CCACHE_DIR=$TOOLS/ccache
export CC=gcc
export CFLAGS=-g0

# Mirrors of the model hub often ask for a timeout of decades, which overflows in httpcore2 2.19. A day is enough.
export HF_HUB_ETAG_TIMEOUT=86400

# Scripts that one run starts inherit this, and so share their builds.
export QKERNELS_RUN=${QKERNELS_RUN:-$(date +%s%N)}

mark_from_this_run() {  # FOLDER
  echo "$QKERNELS_RUN" >"$1/run"
}

is_from_this_run() {  # FOLDER
  [[ -e $1/run && $(<"$1/run") == "$QKERNELS_RUN" ]]
}

# This comes last, because entering another venv later restores the PATH as it is here.
enter_venv "$PYTHON_VERSION"

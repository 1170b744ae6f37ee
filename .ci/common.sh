# Sourced by the other scripts: goes to the checkout's root and enters a venv. They need x86-64 Debian 12, as root.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
TOOLS=${QKERNELS_TOOLS:-${TMPDIR:-/tmp}/qkernels-tools}  # kept between runs

[[ -e $TOOLS/venv/bin/pip ]] || python3 -m venv "$TOOLS/venv"
source "$TOOLS/venv/bin/activate"
pip install --quiet build wheel "setuptools>=77" Cython numpy ml_dtypes hypothesis pytest pytest-xdist "safetensors>=0.8"

apt_install() {
  dpkg -s "$@" >/dev/null 2>&1 || { apt-get -qq update && apt-get -qq install --yes --no-install-recommends "$@"; }
}

# The same files are built several times.
apt_install ccache
export PATH=/usr/lib/ccache:$PATH CCACHE_DIR=$TOOLS/ccache
export CFLAGS=-g0  # debugging information adds a third to the time of a build

# build_into FOLDER [WRAPPER...]: builds the package there, with the environment's CC and CFLAGS.
build_into() {
  local folder=$1
  shift
  rm -rf "$folder"
  mkdir -p "$folder"
  "$@" python setup.py build --build-lib "$folder" --build-temp "$folder/objects" >"$folder/log" 2>&1 ||
    { cat "$folder/log"; return 1; }
}

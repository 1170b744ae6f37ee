# Sourced after common.sh. Provides $QEMU (a folder of emulators), $ARM/python (an emulated aarch64 CPython 3.11 with
# NumPy and pytest) and $ARM/cross (runs a command so that it builds for that Python).
ARM=$TOOLS/arm
QEMU=$ARM/qemu/usr/bin

# unpack ARCH SOURCES_EDIT FOLDER PACKAGE...: with an apt state of its own, so that the host's is untouched.
unpack() {
  local arch=$1 edit=$2 folder=$3 state=$ARM/apt-$1
  shift 3
  mkdir -p "$state"/{lists/partial,cache/archives/partial,sources,debs} "$folder"
  : >"$state/status"
  sed "$edit" /etc/apt/sources.list.d/debian.sources >"$state/sources/debian.sources"
  local apt=(apt-get -qq -o APT::Architecture="$arch" -o APT::Architectures="$arch" -o APT::Sandbox::User=root
    -o Dir::Etc::SourceParts="$state/sources" -o Dir::State::Lists="$state/lists"
    -o Dir::State::status="$state/status" -o Dir::Cache="$state/cache")
  "${apt[@]}" update
  (cd "$state/debs" && "${apt[@]}" download "$@" && for deb in *.deb; do dpkg -x "$deb" "$folder"; done)
}

apt_install gcc-aarch64-linux-gnu libc6-dev-arm64-cross
if [[ ! -e $ARM/ready ]]; then
  unpack arm64 '' "$ARM/root" python3.11-minimal libpython3.11-{minimal,stdlib,dev} libc6 libgcc-s1 libstdc++6 \
    zlib1g libexpat1 libssl3 libffi8 libbz2-1.0 liblzma5 libsqlite3-0 libuuid1 libcrypt1
  # Debian 12's own QEMU aborts when a forked child starts a thread.
  unpack amd64 's/bookworm-updates/bookworm-backports/' "$ARM/qemu" qemu-user/bookworm-backports
  python -m compileall -qq "$ARM/root/usr/lib/python3.11" || true
  pip install --quiet --upgrade --target "$ARM/site" --python-version 3.11 --only-binary=:all: \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 numpy ml_dtypes hypothesis pytest
  mkdir -p "$ARM/sysconfig"
  cp "$ARM/root/usr/lib/python3.11/_sysconfigdata__aarch64-linux-gnu.py" "$ARM/sysconfig/"
  cat >"$ARM/python" <<END
#!/bin/sh
# -0 makes this script sys.executable, so that subprocesses are emulated too.
export PYTHONPATH="$ARM/site\${PYTHONPATH:+:\$PYTHONPATH}" PYTHONNOUSERSITE=1
exec "$QEMU/qemu-aarch64" -L "$ARM/root" -0 "$ARM/python" -E PYTHONHOME="$ARM/root/usr" "$ARM/root/usr/bin/python3.11" "\$@"
END
  cat >"$ARM/cross" <<END
#!/bin/sh
export _PYTHON_HOST_PLATFORM=linux-aarch64 _PYTHON_SYSCONFIGDATA_NAME=_sysconfigdata__aarch64-linux-gnu
export PYTHONPATH="$ARM/sysconfig"
export CPPFLAGS="-I$ARM/site/numpy/_core/include -I$ARM/root/usr/include/python3.11 -idirafter $ARM/root/usr/include"
exec "\$@"
END
  chmod +x "$ARM/python" "$ARM/cross"
  touch "$ARM/ready"
fi

# Sourced after common.sh. Provides $QEMU, a folder of emulators, and an emulated aarch64 Python.
QEMU=$TOOLS/qemu/usr/bin
ARM_LIBC=/usr/aarch64-linux-gnu

# Debian 12's own QEMU aborts when a forked child starts a thread, so this takes the one in backports. It has an apt
# state of its own, so that the host's is untouched.
unpack_qemu() {
  local state=$TOOLS/qemu/apt
  rm -rf "$TOOLS/qemu"
  mkdir -p "$state"/{lists/partial,cache/archives/partial,sources}
  : >"$state/status"
  sed 's/bookworm-updates/bookworm-backports/' /etc/apt/sources.list.d/debian.sources >"$state/sources/debian.sources"
  local apt=(apt-get -qq -o APT::Sandbox::User=root
    -o Dir::Etc::SourceParts="$state/sources" -o Dir::State::Lists="$state/lists"
    -o Dir::State::status="$state/status" -o Dir::Cache="$state/cache")
  "${apt[@]}" update
  (cd "$state" && "${apt[@]}" download qemu-user/bookworm-backports)
  dpkg --extract "$state"/qemu-user_*.deb "$TOOLS/qemu"
  touch "$TOOLS/qemu/ready"
}
[[ -e $TOOLS/qemu/ready ]] || unpack_qemu

has_arm_python() {  # VERSION
  micromamba create --dry-run --quiet --yes --prefix "$TOOLS/dry-run" --channel conda-forge \
    --platform linux-aarch64 "python=$1" >/dev/null 2>&1
}

# set_up_arm VERSION: provides $ARM/python, an emulated aarch64 CPython with the latest NumPy and pytest, and
# $ARM/cross, which runs a command so that it builds for that Python. The active venv must have the same version.
set_up_arm() {
  local version=$1
  ARM=$TOOLS/arm-$version
  local root=$ARM/root site=$ARM/site
  local settings=_sysconfigdata__linux_aarch64-linux-gnu

  if is_from_this_run "$ARM"; then
    return
  fi
  apt_install gcc-aarch64-linux-gnu libc6-dev-arm64-cross
  conda_environment "$root" --platform linux-aarch64 "python=$version"
  rm -rf "$site"
  pip install --quiet --target "$site" --only-binary=:all: \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 numpy "${SUITE_PACKAGES[@]}"

  cat >"$ARM/python" <<END
#!/bin/sh
# -0 makes this script sys.executable, so that subprocesses are emulated too.
export PYTHONPATH="$site\${PYTHONPATH:+:\$PYTHONPATH}" PYTHONNOUSERSITE=1
exec "$QEMU/qemu-aarch64" -L "$ARM_LIBC" -0 "$ARM/python" -E PYTHONHOME="$root" "$root/bin/python$version" "\$@"
END

  # The settings get a folder of their own, so that the host's Python finds no other module of the emulated one.
  mkdir -p "$ARM/sysconfig"
  cp "$root/lib/python$version/$settings.py" "$ARM/sysconfig/"
  cat >"$ARM/cross" <<END
#!/bin/sh
export _PYTHON_HOST_PLATFORM=linux-aarch64 _PYTHON_SYSCONFIGDATA_NAME=$settings PYTHONPATH="$ARM/sysconfig"
export CC=aarch64-linux-gnu-gcc LDSHARED="aarch64-linux-gnu-gcc -shared" AR=aarch64-linux-gnu-ar
export CPPFLAGS="-I$site/numpy/_core/include -I$root/include/python$version"
exec "\$@"
END
  chmod +x "$ARM/python" "$ARM/cross"
  mark_from_this_run "$ARM"
}

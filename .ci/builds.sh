# Sourced after common.sh. The builds that several scripts test. Each function sets $PACKAGE, the folder to import
# from, whose `objects` holds libqkernels.a.
CLANG=clang-22
SANITIZE="-fsanitize=address,undefined -fno-sanitize-recover=all"
# With inline checks, the unrolled kernels take ten minutes to compile.
SANITIZE_QUICKLY="-O1 -g1 -fno-sanitize-address-use-after-scope --param=asan-instrumentation-with-call-threshold=0"
# These checks would triple the build, and ASan stops at any access through such a pointer.
SANITIZE_QUICKLY+=" -fno-sanitize=null,object-size,pointer-overflow"

# build_into FOLDER [WRAPPER...]: builds the package there, with the environment's CC and CFLAGS, once in a run.
# A new run starts afresh, because the folder may have come from another checkout. The compiler cache makes that quick.
build_into() {
  PACKAGE=$1
  shift
  if is_from_this_run "$PACKAGE"; then
    return
  fi
  rm -rf "$PACKAGE"
  mkdir -p "$PACKAGE"
  "$@" python setup.py build --build-lib "$PACKAGE" --build-temp "$PACKAGE/objects" >"$PACKAGE/log" 2>&1 ||
    { cat "$PACKAGE/log"; return 1; }
  mark_from_this_run "$PACKAGE"
}

build_with_gcc() {
  QKERNELS_RELEASE=1 build_into "$TOOLS/x86"
}

build_with_clang() {
  apt_install "$CLANG"
  QKERNELS_RELEASE=1 CC=$CLANG build_into "$TOOLS/clang"
}

build_sanitized() {
  QKERNELS_LAST_CFLAGS=$SANITIZE_QUICKLY CFLAGS=$SANITIZE LDFLAGS=$SANITIZE build_into "$TOOLS/sanitized"
}

# Needs emulators.sh. Like set_up_arm, it also sets $ARM.
build_for_arm() {
  set_up_arm "$PYTHON_VERSION"
  QKERNELS_RELEASE=1 build_into "$ARM/package" "$ARM/cross"
}

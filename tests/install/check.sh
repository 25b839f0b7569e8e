#!/usr/bin/env bash
# Uses moekern as another project would. The argument names the check; meson.build sets the variables.
set -euo pipefail

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cp "$SOURCE/examples/c/minimal.c" .
unset LD_LIBRARY_PATH # Meson points it at the build, which would hide a broken install

prefix=$work/root$PREFIX
libdir=$work/root$LIBDIR
soname=libmoekern.so.${VERSION%%.*}

fail() { echo "$*" >&2; exit 1; }
skip() { echo "$*"; exit 77; }
need() { command -v "$1" >/dev/null || skip "$1 is not installed"; }
expect() { [[ $2 == "$3" ]] || fail "$1 is '$2', but must be '$3'"; }
quietly() { "$@" >"$work/log" 2>&1 || fail "$(cat "$work/log")"; }
ask() {
  PKG_CONFIG_PATH=$libdir/pkgconfig pkg-config --define-variable=prefix="$prefix" "$@" moekern
}
run_client() {
  local output
  output=$("$@")
  expect "the client's output" "$output" 'y[0] = 1.8276'
}

install_moekern() {
  [[ $SANITIZERS == none ]] || skip 'a sanitized library needs its sanitizer in every client'
  # `ninja uninstall` goes by this log, so that of a real install must survive.
  local log=$BUILD/meson-logs/install-log.txt
  [[ ! -e $log ]] || cp "$log" kept-log
  quietly "$MESON" install -C "$BUILD" --no-rebuild --destdir "$work/root"
  if [[ -e kept-log ]]; then mv kept-log "$log"; else rm "$log"; fi
}

check_runtimes() {
  need readelf
  install_moekern
  local dynamic library output
  dynamic=$(LC_ALL=C readelf --dynamic "$libdir/libmoekern.so.$VERSION")
  entries() { sed -n "s/.*($1).*\[\(.*\)\]/\1/p" <<<"$dynamic"; }
  expect 'the soname' "$(entries SONAME)" "$soname"
  for library in $(entries NEEDED); do
    [[ $library =~ ^(lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|c\+\+|c\+\+abi)|ld-linux.*)\.so ]] ||
      fail "the library needs $library, which is no C or C++ runtime"
  done
  # This program brings only libc, libm and libdl, and resolves every symbol at once.
  LD_LIBRARY_PATH=$libdir "$BUILD/examples/load"
  output=$("$BUILD/examples/load" "$work/absent.so") && fail 'an absent library was loaded'
  expect 'the report of an absent library' "${output%%:*}" 'moekern is not available'
}

check_pkg_config() {
  need pkg-config
  install_moekern
  expect 'the version' "$(ask --modversion)" "$VERSION"
  ${CC:-cc} $(ask --cflags) minimal.c $(ask --libs) -o client
  run_client env LD_LIBRARY_PATH="$libdir" ./client
}

check_cmake() {
  need cmake
  install_moekern
  cp "$SOURCE/tests/install/cmake/CMakeLists.txt" .
  quietly cmake -B build -G Ninja -DCMAKE_PREFIX_PATH="$prefix" -DVERSION="$VERSION" \
    -DCMAKE_FIND_ROOT_PATH="$work" \
    -DCMAKE_FIND_ROOT_PATH_MODE_PACKAGE=ONLY
  quietly cmake --build build
  run_client build/client
  [[ ! -e $libdir/libmoekern.a ]] || run_client build/static_client
}

check_static() {
  need pkg-config
  install_moekern
  [[ -e $libdir/libmoekern.a ]] || skip 'this build has no static library'
  expect 'its other global symbols' \
    "$(nm --extern-only --defined-only --print-file-name "$libdir/libmoekern.a" | grep -vc ' moekern_')" 0
  rm "$libdir"/libmoekern.so*
  ${CC:-cc} minimal.c $(ask --static --cflags --libs) -o client
  run_client ./client
}

# All but compiling the library again, which takes minutes.
check_subproject() {
  cp "$SOURCE/tests/install/subproject/meson.build" .
  mkdir subprojects
  ln -s "$SOURCE" subprojects/moekern
  quietly "$MESON" setup build --force-fallback-for=moekern -Dmoekern:cuda="$CUDA"
  quietly ninja -C build client.p/minimal.c.o
  quietly ninja -C build -n
  ninja -C build -t commands >commands
  grep -q -- "-o client .*libmoekern.so.$VERSION" commands || fail 'the client is not linked to moekern'
  expect 'the C++ standard' "$(grep -o -- '-std=c++[0-9]*' commands | sort -u)" '-std=c++20'
  expect 'the number of tests and examples' "$(grep -cE 'moekern/(tests|examples)/' commands)" 0
}

"check_${1//-/_}"

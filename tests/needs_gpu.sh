#!/bin/sh
# Runs a program that exits with 77, Meson's skip, if it finds no GPU.
"$@"
status=$?
if [ "$status" = 77 ] && [ "$MOEKERN_TEST_REQUIRE_GPU" = 1 ]; then
  echo 'MOEKERN_TEST_REQUIRE_GPU is 1, so this is a failure' >&2
  exit 1
fi
exit "$status"

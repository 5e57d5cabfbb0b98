# Sourced by scripts/setup and scripts/bench/peers. Compatible with bash 3.2.

is_supported_python() {
  "$1" -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null
}

# Creates a virtual environment at $1, unless it has one with a supported Python.
create_venv() {
  if is_supported_python "$1/bin/python" && [ -x "$1/bin/pip" ]; then return; fi
  local python clear_option=
  # --clear deletes the directory's contents, so it applies only to an outdated environment.
  if [ -f "$1/pyvenv.cfg" ] && ! is_supported_python "$1/bin/python"; then clear_option=--clear; fi
  for python in "${PYTHON:-python3.15}" "${PYTHON:-python3}"; do
    if is_supported_python "$python"; then
      "$python" -m venv $clear_option "$1" >&2
      return
    fi
  done
  echo "steer needs Python 3.15 or newer, and $python is older or missing; set PYTHON to its path." >&2
  return 1
}

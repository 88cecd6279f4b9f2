# Sourced by scripts/demo and scripts/test: `environment FOLDER REQUIREMENT` moves to the project's root, makes a
# virtual environment there if it is missing or out of date, and puts it on PATH. PYTHON names the interpreter.
environment() {
    cd "$(dirname "${BASH_SOURCE[0]}")/.."
    local python="${PYTHON:-python3}"
    if ! cmp -s pyproject.toml "$1/installed.toml"; then
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
            echo "unetcl needs Python 3.11 or newer. Name one with PYTHON=/path/to/python." >&2
            exit 2
        }
        echo "Installing into $1 ..." >&2
        "$python" -m venv "$1"
        "$1/bin/python" -m pip install --quiet --disable-pip-version-check --editable "$2"
        cp pyproject.toml "$1/installed.toml"
    fi
    PATH="$PWD/$1/bin:$PATH"
}

# Sourced by the other scripts. Keeps uv and one environment per TensorFlow line under .venvs/.

root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"

find_or_install_uv() {
    local own="$root/.venvs/uv"
    if command -v uv; then return; fi
    if [ ! -x "$own/bin/uv" ]; then
        echo "Installing uv in $own" >&2
        if python3 -m venv "$own" >&2; then
            "$own/bin/pip" install --quiet uv==0.13.15 >&2 || return
        else # No Python, or one without venv: uv's own installer needs neither.
            curl -LsSf https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL="$own/bin" sh >&2 || return
        fi
    fi
    echo "$own/bin/uv"
}

# prepare LINE [EXTRAS]: LINE is "estimator" (TensorFlow 2.15.1) or "newest".
prepare() {
    local line="$1" extras="${2:-}" venv="$root/.venvs/$1"
    case "$line" in
        estimator) extras="estimator${extras:+,$extras}" ;;
        newest) ;;
        *) echo "Unknown TensorFlow line '$line'. Choose estimator or newest." >&2; exit 2 ;;
    esac
    FINALIZER_UV="$(find_or_install_uv)"
    export FINALIZER_UV
    if [ ! -x "$venv/bin/python" ]; then
        echo "Installing the $line TensorFlow line in $venv" >&2
        "$FINALIZER_UV" venv --quiet --no-project --python 3.11 "$venv"
    fi
    # From the root, because uv splits the path of a constraints file at spaces.
    (cd "$root" && "$FINALIZER_UV" pip install --quiet --compile-bytecode --python "$venv" \
        --constraints "scripts/constraints/$line.txt" --editable ".${extras:+[$extras]}")
}

# What check-windows and check-arm share: their arguments, and a Python for another system.
folder=$(realpath -m "$1")
cd "$(dirname "$0")/.."

# By default, the tests that need no framework.
arguments=("${@:2}")
[[ $# -gt 1 ]] || arguments=(
    tests/backends/{kernels,test_interrupts.py}
    tests/{checkpoint/test_config,engine/test_errors,optimizers/test_reference}.py
)
arguments+=(-q -p no:cacheprovider)

install_python() {
    micromamba create -qy -p "$folder/python" -c conda-forge --platform "$1" python=3.14 "${@:2}"
}

install_wheels() {
    pip install --quiet --upgrade --no-compile --only-binary :all: --python-version 3.14 \
        --target "$@" . hypothesis pytest
}

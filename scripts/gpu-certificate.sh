#!/usr/bin/env bash
# Get a certificate from an offline GPU machine that has its own Python, torch, gcc and nvcc.
#
#   scripts/gpu-certificate.sh gather [PYTHON_VERSION]   on Debian or Ubuntu, online: fills .gpu-wheels/
#   scripts/gpu-certificate.sh run OUT [OPTION...]       on the GPU machine, in a copy of this checkout
#
# `run` lays a virtual environment over that machine's python3 (or $PYTHON), which it leaves as it is, builds
# DeepSpeed's three ops, and writes certificate.json, junit.xml and logs.tar.gz to OUT. It exits 0 only for
# `certified`. The options are those of `envbuilder certify`.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
carried=$root/.gpu-wheels
python=${PYTHON:-python3}
limit_mib=60

gather() {
    local version=${1:-3.12} list=$root/scripts/gpu-wheels.txt platforms=() minor
    for minor in 17 24 27 28; do platforms+=(--platform "manylinux_2_${minor}_x86_64"); done
    mkdir "$work/wheels"
    grep -v '^deepspeed' "$list" >"$work/binary.txt"
    "$python" -m pip download --quiet --no-deps --only-binary :all: --python-version "$version" \
        "${platforms[@]}" --platform manylinux2014_x86_64 --dest "$work/wheels" -r "$work/binary.txt"
    "$python" -m pip download --quiet --no-deps --dest "$work/wheels" "$(grep '^deepspeed' "$list")"

    # async_io needs libaio, which GPU images seldom have. Its run-time package has two names.
    (
        cd "$work"
        apt-get download libaio-dev "$(apt-cache depends libaio-dev | grep -om1 'libaio1[a-z0-9]*')"
        for package in ./*.deb; do dpkg-deb -x "$package" libaio; done
        cp libaio/usr/include/libaio.h wheels/
        cp "$(find libaio -type f -name 'libaio.so.*')" wheels/libaio.so
    )
    local size
    size=$(du -sm "$work/wheels" | cut -f1)
    ((size < limit_mib)) || { echo "The files take $size MiB, and the limit is $limit_mib." >&2; exit 1; }
    rm -rf "$carried"
    mv "$work/wheels" "$carried"
    echo "$carried: $size MiB"
}

run() {
    out=$1
    shift
    [[ -f $carried/libaio.so ]] || { echo "$carried is missing: run '$0 gather' first." >&2; exit 2; }
    mkdir -p "$out" "$work/libaio"
    rm -f "$out"/{certificate.json,junit.xml,logs.tar.gz,bug-report.txt}
    local venv=$work/venv theirs
    theirs=$("$python" -c 'import importlib.util as u, pathlib; print(pathlib.Path(u.find_spec("torch").origin).parents[1])')

    # --system-site-packages would miss a torch that is in a virtual environment itself.
    "$python" -m venv --without-pip "$venv"
    "$venv/bin/python" - "$theirs" <<'PYTHON'
import pathlib, sys, sysconfig
pathlib.Path(sysconfig.get_path("purelib"), "theirs.pth").write_text(f"import site; site.addsitedir({sys.argv[1]!r})\n")
PYTHON
    PATH=$venv/bin:$PATH:$("$python" -c 'import sysconfig; print(sysconfig.get_path("scripts"))')
    local install=(python -m pip install --no-index --no-deps --no-cache-dir --ignore-installed)
    "${install[@]}" --quiet "$carried"/*.whl

    local aio=$work/libaio part
    cp "$carried"/libaio.{h,so} "$aio"
    ln -s libaio.so "$aio/$(readelf -d "$aio/libaio.so" | sed -n 's/.*SONAME.*\[\(.*\)\]/\1/p')"
    # For the build alone: the checks get no path that the machine's own Python would not have.
    local headers=$aio${CPATH:+:$CPATH}
    for part in "$theirs"/nvidia/*; do headers+=:$part/include; done # a small toolkit lacks cusparse.h

    local gpu=${TORCH_CUDA_ARCH_LIST:-$(python -c 'import torch; print("%d.%d" % torch.cuda.get_device_capability())')}
    echo "$SECONDS s: building the ops for $gpu"
    mkdir -p "$work/result/logs"
    DS_ACCELERATOR=cuda DS_BUILD_FUSED_ADAM=1 DS_BUILD_CPU_ADAM=1 DS_BUILD_AIO=1 DS_ENABLE_NINJA=1 \
        CPATH=$headers LIBRARY_PATH=$aio${LIBRARY_PATH:+:$LIBRARY_PATH} \
        TORCH_CUDA_ARCH_LIST=$gpu MAX_JOBS=$(nproc) CFLAGS="-I$aio" LDFLAGS="-L$aio -Wl,-rpath,$aio" \
        "${install[@]}" --verbose --no-build-isolation "$carried"/deepspeed-*.tar.gz \
        >"$work/result/logs/build.log" 2>&1 || {
        grep -aE -m 20 'error *:|fatal|Error' "$work/result/logs/build.log" | cut -c -300 || true
        echo "The ops did not build. $out/logs.tar.gz has the whole log." >&2
        exit 1
    }

    # One hung check must not use up a short loan of the machine.
    echo "$SECONDS s: checking"
    python -c 'import sys; sys.path.insert(0, sys.argv.pop(1)); import envbuilder.__main__' "$root" \
        certify "$venv/bin/python" --require certified --time-limit 200 --out "$work/result" --junit "$out/junit.xml" "$@"
}

finish() {
    if [[ -d $work/result/logs ]]; then tar -czf "$out/logs.tar.gz" -C "$work/result" logs; fi
    for file in "$work"/result/{certificate.json,logs/bug-report.txt}; do
        if [[ -f $file ]]; then cp "$file" "$out/"; fi
    done
    rm -rf "$work"
}

work=$(mktemp -d)
trap finish EXIT
case ${1:-}:${2:+given} in
    gather:*) gather "${2:-}" ;;
    run:given) run "${@:2}" ;;
    *) sed -n '2,9s/^# \?//p' "${BASH_SOURCE[0]}" >&2; exit 2 ;;
esac

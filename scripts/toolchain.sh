# shellcheck shell=bash
# Sourced by the other scripts. Puts private copies of PostgreSQL and of any missing build tool in
# a cache, so that nothing needs root and no installed server or cluster is touched.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

# Root runs its servers as `nobody`, who cannot enter root's home.
if ((EUID == 0)); then cache_home=/var/cache; else cache_home=${XDG_CACHE_HOME:-$HOME/.cache}; fi
cache=${BULKHEAP_CACHE:-$cache_home/bulkheap}
debian=$cache/debian
umask 022
mkdir -p "$debian"

export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$cache/target}
export PATH=$PATH:$debian/usr/bin:$debian/bin
triplet=$(uname -m)-linux-gnu
LD_LIBRARY_PATH=$debian/usr/lib/$triplet:$debian/lib/$triplet${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export LD_LIBRARY_PATH

say() { printf '\n== %s\n' "$*" >&2; }

# Gives the script a TMPDIR that is removed when it ends. The servers' user must get through it.
use_scratch_directory() {
    TMPDIR=$(mktemp -d)
    export TMPDIR
    chmod 711 "$TMPDIR"
    trap 'rm -rf "$TMPDIR"' EXIT
}

extension_version() { sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml; }

supported_majors() { sed -n 's/^pg\([0-9][0-9]*\) = .*/\1/p' Cargo.toml; }

# Puts the last commit in directory $1, as PGXN takes it.
write_pgxn_archive() {
    local name
    name=bulkheap-$(extension_version)
    git archive --prefix="$name/" --output="$1/$name.zip" HEAD
}

# Runs an apt program with package lists and downloads of its own.
private_apt() {
    local options=(-o "Dir::State::Lists=$cache/apt/lists" -o "Dir::Cache=$cache/apt"
        -o Debug::NoLocking=true -o "APT::Sandbox::User=$(id -un)")
    mkdir -p "$cache/apt/lists/partial" "$cache/apt/archives/partial"
    if [[ -z $(find "$cache/apt/updated" -mtime -1 2>/dev/null) ]]; then
        # One unreachable source of the system's must not stop us.
        apt-get "${options[@]}" -qq update >&2 || true
        touch "$cache/apt/updated"
    fi
    "$1" "${options[@]}" "${@:2}"
}

# Unpacks Debian packages, and those of their dependencies that the system lacks, under $debian.
# Those named in $without_dependencies come alone.
unpack_debian() {
    local stamp=$debian/.unpacked-$1 package
    [[ -e $stamp ]] && return
    say "Fetching $*"
    private_apt apt-get install -qq --download-only --reinstall --no-install-recommends "$@" >&2 || return
    for package in ${without_dependencies:-}; do
        (cd "$cache/apt/archives" && private_apt apt-get download -qq "$package" >&2) || return
    done
    for package in "$cache"/apt/archives/*.deb; do
        # The C library must stay the one that matches the system's loader.
        [[ $package == */libc6* ]] || dpkg --extract "$package" "$debian" || return
        rm "$package"
    done
    touch "$stamp"
}

use_postgres_build_tools() {
    unpack_debian bison flex m4 make bzip2
    export BISON_PKGDATADIR=$debian/usr/share/bison M4=$debian/usr/bin/m4
}

# Fetches the upstream archive of source package $1 into this directory, and unpacks it. $2 names
# another suite than the system's.
unpack_debian_source() {
    local mirror suite options
    # shellcheck disable=SC2016 # These are apt's placeholders.
    read -r mirror suite < <(private_apt apt-get indextargets --format '$(REPO_URI) $(RELEASE)' \
        'Label: Debian' 'Component: main' | sort | head -n 1)
    echo "deb-src $mirror ${2:-$suite} main" >sources.list
    mkdir -p lists/partial
    options=(-o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=/dev/null
        -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o "APT::Sandbox::User=$(id -un)" -qq)
    apt-get "${options[@]}" update
    apt-get "${options[@]}" source --download-only --tar-only "$1"
    tar --extract --strip-components=1 --file ./*.orig.tar.??*
}

debian_major() {
    private_apt apt-cache depends postgresql | sed -n 's/.*Depends: postgresql-\([0-9]*\)$/\1/p'
}

use_libclang() {
    local major
    # Two copies of clang's headers would hide each other.
    compgen -G '/usr/lib/llvm-*/lib/clang/*/include/stddef.h' >/dev/null && return
    if ! compgen -G "$debian/.unpacked-libclang*" >/dev/null; then
        major=$(private_apt apt-cache depends libclang-dev | sed -n 's/.*libclang-\([0-9]*\)-dev/\1/p')
        unpack_debian "libclang1-$major" "libclang-common-$major-dev"
    fi
    # Away from its usual place it does not find its own headers.
    BINDGEN_EXTRA_CLANG_ARGS="-isystem $(echo "$debian"/usr/lib/llvm-*/lib/clang/*/include)"
    export LIBCLANG_PATH=$debian/usr/lib/$triplet BINDGEN_EXTRA_CLANG_ARGS
}

use_cargo_pgrx() {
    export PATH=$cache/pgrx/bin:$PATH PGRX_HOME=$cache/pgrx/home
    mkdir -p "$PGRX_HOME"
    [[ $(cargo pgrx --version 2>/dev/null) == *0.17.0 ]] && return
    say "Building cargo-pgrx"
    unpack_debian libssl-dev
    OPENSSL_STATIC=1 OPENSSL_LIB_DIR=$debian/usr/lib/$triplet OPENSSL_INCLUDE_DIR=$debian/usr/include \
        CFLAGS=-I$debian/usr/include/$triplet CARGO_TARGET_DIR=$cache/pgrx/target \
        cargo install cargo-pgrx --version 0.17.0 --locked --debug --config profile.dev.debug=false \
        --root "$cache/pgrx"
}

# Prints the pg_config of Debian's server, unpacked into the cache.
debian_postgres() {
    # The headers' package would bring all of LLVM.
    without_dependencies="postgresql-server-dev-$1 libpq-dev" \
        unpack_debian "postgresql-$1" "postgresql-client-$1" || return
    echo "$debian/usr/lib/postgresql/$1/bin/pg_config"
}

# Prints the pg_config of conda-forge's server of version $1, beside any further packages.
conda_postgres() {
    local prefix=$cache/conda/$1${2:+-$2}
    if [[ ! -e $prefix/include/xlocale.h ]]; then
        say "Fetching PostgreSQL $1"
        micromamba create --yes --quiet --root-prefix "$cache/mamba" --prefix "$prefix" \
            --channel conda-forge "postgresql=$1" "${@:2}" >&2 || return
        # Its headers were configured on a system that still had this file.
        echo '#include <locale.h>' >"$prefix/include/xlocale.h"
    fi
    echo "$prefix/bin/pg_config"
}

# Prints the pg_config of a server that `cargo pgrx init` builds from PostgreSQL's own download.
pgrx_postgres() {
    use_cargo_pgrx >&2 || return
    cargo pgrx info pg-config "pg$1" 2>/dev/null && return
    use_postgres_build_tools
    cargo pgrx init "--pg$1" download --no-run --configure-flag=--without-{icu,readline,zlib} >&2 &&
        cargo pgrx info pg-config "pg$1"
}

# Prints the pg_config of a private server of one major version, or fails if none can be had.
postgres_of() {
    if command -v micromamba >/dev/null; then
        conda_postgres "$1"
    elif [[ $1 == "$(debian_major)" ]]; then
        debian_postgres "$1"
    else
        pgrx_postgres "$1"
    fi
}

# The version for a command that needs just one.
default_major() {
    if command -v micromamba >/dev/null; then echo 18; else debian_major; fi
}

# Points cargo and the test harness at one server. Sets $pg_features.
use_postgres() {
    use_libclang
    command -v make >/dev/null || use_postgres_build_tools
    export PGRX_PG_CONFIG_PATH=$1 PG_CONFIG=$1
    if [[ $1 == "$cache"/@(assertions|pgrx)/* ]]; then
        # Programs built from source would otherwise load Debian's older libpq, once that is unpacked.
        LD_LIBRARY_PATH=$("$1" --libdir):$LD_LIBRARY_PATH
    fi
    pg_features=(--no-default-features --features "pg$("$1" --version | grep -oE '[0-9]+' | head -n 1)")
}

# Builds with profile $1 (debug or release) and installs. Further arguments are for make.
install_extension() {
    make --silent all install "target_dir=$CARGO_TARGET_DIR" "PROFILE=$1" "${@:2}"
}

releases=(0.1.0:9cc797a 0.2.0:5db430a)

# Sets $RELEASED_LIBRARIES to a directory that has the library of each of $releases, built from its commit
# with profile $1.
use_released_libraries() {
    local release version commit source
    export RELEASED_LIBRARIES=$cache/released/${pg_features[-1]}-$1
    for release in "${releases[@]}"; do
        version=${release%:*} commit=${release#*:}
        [[ -e $RELEASED_LIBRARIES/$version.so ]] && continue
        say "Building bulkheap $version"
        source=$(mktemp -d)
        git cat-file -e "$commit" || git fetch --unshallow
        git archive "$commit" | tar --extract --directory "$source"
        # Under another name it can share our build of its dependencies.
        sed -i 's/^\[lib\]$/&\nname = "released"/' "$source/Cargo.toml"
        cargo build --locked --lib --profile "${1/debug/dev}" --manifest-path "$source/Cargo.toml" "${pg_features[@]}"
        install -D "$CARGO_TARGET_DIR/$1/libreleased.so" "$RELEASED_LIBRARIES/$version.so"
    done
}

# Builds and installs the extensions that the tests load beside ours. They build our crate without
# its entry point, so call this before install_extension.
install_test_extensions() {
    local name
    cargo build --locked --package tens --package probe "${pg_features[@]}"
    for name in tens probe; do
        install -m 755 "$CARGO_TARGET_DIR/debug/lib$name.so" "$("$PG_CONFIG" --pkglibdir)/$name.so"
    done
    cp examples/tens/tens{.control,--1.sql} "$("$PG_CONFIG" --sharedir)/extension"
}

# Sets $PSYCOPG_PYTHON to a Python that has psycopg, for the test of that client.
use_psycopg() {
    unpack_debian python3-psycopg
    PSYCOPG_PYTHON=$(PATH=$debian/usr/bin:/usr/bin command -v python3)
    export PSYCOPG_PYTHON PYTHONPATH=$debian/usr/lib/python3/dist-packages
}

# Prints the directory of programs of a Python environment that has the packages in file $1.
python_with() {
    local prefix
    prefix=$cache/python/$(cksum <"$1" | cut -d ' ' -f 1)
    if [[ ! -e $prefix/complete ]]; then
        say "Fetching the Python packages in $1"
        python3 -m venv "$prefix" && "$prefix/bin/pip" install --quiet --requirement "$1" >&2 || return
        touch "$prefix/complete"
    fi
    echo "$prefix/bin"
}

# Gives the servers the locale en_US.UTF-8, if the system lacks it.
use_locale() {
    locale -a | grep -qix en_US.utf8 && return
    export LOCPATH=$cache/locales
    [[ -e $LOCPATH/en_US.UTF-8 ]] && return
    unpack_debian locales
    mkdir -p "$LOCPATH"
    I18NPATH=$debian/usr/share/i18n localedef --inputfile=en_US --charmap=UTF-8 "$LOCPATH/en_US.UTF-8"
}

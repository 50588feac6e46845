#!/usr/bin/env bash
# Print the licences of all that is linked into the released binaries. A text is printed once, after the
# names of everything that comes with it.
set -euo pipefail
shopt -s inherit_errexit
export LC_ALL=C
cd "$(dirname "$0")/.."

die() { echo "notices.sh: $*" >&2; exit 1; }

declare -A users
texts=()

credit() { # NAME FILE
    local sum
    [ -f "$2" ] || die "the licence of $1 is not at $2"
    sum=$(sha256sum <"$2")
    [[ -v users[$sum] ]] || texts+=("$sum" "$2")
    users[$sum]+="$1: ${2##*/}"$'\n'
}

# A line for each crate that is not ours: name and version, directory, licence, and where it comes from.
linked_crates() {
    local targets linked
    # The same targets that cargo-deny checks.
    mapfile -t targets < <(sed -n '/^targets = /,/^]/s/^ *"\(.*\)",$/\1/p' deny.toml)
    linked=$(cargo tree --locked --package fairlead --edges normal,no-proc-macro --prefix none \
        "${targets[@]/#/--target=}" | cut -d' ' -f1,2)
    cargo metadata --locked --format-version 1 "${targets[@]/#/--filter-platform=}" |
        jq -r --arg linked "$linked" '
            .packages[] | select(.source) | "\(.name) v\(.version)" as $name
            | select($linked | split("\n") | index($name))
            | [$name, (.manifest_path | rtrimstr("/Cargo.toml")), .license // "see its text", .repository // ""]
            | @tsv' | sort
}

credit_crate() { # NAME DIR LICENCE
    local files file
    mapfile -t files < <(find "$2" -type f ! -name '*.rs' \
        \( -iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'copyright*' -o -iname 'notice*' \) | sort)
    if [ ${#files[@]} -eq 0 ]; then
        # That text is the same for everyone. The others name a copyright holder.
        [[ $3 == *Apache-2.0* && $3 != *AND* ]] || die "$1 comes with no text of its licence, $3"
        files=(LICENSE-APACHE)
    fi
    for file in "${files[@]}"; do
        credit "$1" "$file"
    done
}

crates=$(linked_crates)
echo "fairlead $(scripts/version.sh) contains the following work of others."
echo "The Linux image also holds system packages, whose licences are in its /usr/share/doc."
echo
while IFS=$'\t' read -r name dir licence home; do
    echo "$name ($licence) $home"
    credit_crate "$name" "$dir" "$licence"
done <<<"$crates"

cat <<TEXT
The Rust standard library (MIT OR Apache-2.0)
On Linux, the GNU C Library (LGPL-2.1-or-later), linked statically
On Windows, the MinGW-w64 runtime
On both, GCC's support library (GPL-3.0-or-later WITH GCC-exception-3.1)
TEXT
credit "The Rust standard library" LICENSE-APACHE
credit "The GNU C Library" /usr/share/doc/libc6/copyright
credit "The GNU C Library" /usr/share/common-licenses/LGPL-2.1
credit "The MinGW-w64 runtime" /usr/share/doc/mingw-w64-common/copyright

rule=$(printf '=%.0s' {1..80})
for ((i = 0; i < ${#texts[@]}; i += 2)); do
    printf '\n%s\n%s%s\n\n' "$rule" "${users[${texts[i]}]}" "$rule"
    cat "${texts[i + 1]}"
done

#!/usr/bin/env bash
# Unpacks the source of the distribution's Highway into build/highway. Debian and Ubuntu ship it only as a shared
# library for one processor, and a wheel or a cross build needs its own. apt's settings and lists are left as they are.
set -euo pipefail
cd "$(dirname "$0")/.."

# Elsewhere CMake downloads a release.
if [[ -d build/highway ]] || ! command -v apt-get >/dev/null; then exit 0; fi

work=$PWD/build/highway.partial
rm -rf "$work"
mkdir -p "$work"/{lists/partial,none,source}
read -r uri suite component < <(
  apt-get download --print-uris libhwy-dev | sed -E "s|^'(.*)/pool/([^/]+)/.*|\1 $(. /etc/os-release && echo "$VERSION_CODENAME") \2|"
) || { echo "apt does not know libhwy-dev. Run 'apt-get update' first." >&2 && exit 1; }
echo "deb-src $uri $suite $component" >"$work/sources.list"
apt=(apt-get -qq -o "Dir::Etc::SourceList=$work/sources.list" -o "Dir::Etc::SourceParts=$work/none"
  -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work" -o "APT::Sandbox::User=$(id -un)")
cd "$work"
"${apt[@]}" update
"${apt[@]}" source --download-only highway
tar --extract --file highway_*.orig.tar.*z --strip-components 1 --directory source
mv source ../highway
rm -rf "$work"

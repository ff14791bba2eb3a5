package image

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"debug/buildinfo"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strings"
)

// bom is the part of CycloneDX 1.6 that is used. The serial number and the
// time are optional, and are left out so that equal images give equal bytes.
type bom struct {
	Format      string `json:"bomFormat"`
	SpecVersion string `json:"specVersion"`
	Version     int    `json:"version"`
	Metadata    struct {
		Component component `json:"component"`
	} `json:"metadata"`
	Components   []component  `json:"components"`
	Dependencies []dependency `json:"dependencies"`
}

type component struct {
	Ref        string     `json:"bom-ref"`
	Type       string     `json:"type"`
	Name       string     `json:"name"`
	Version    string     `json:"version,omitempty"`
	PURL       string     `json:"purl,omitempty"`
	CPE        string     `json:"cpe,omitempty"`
	Hashes     []hash     `json:"hashes,omitempty"`
	Properties []property `json:"properties,omitempty"`
}

type hash struct {
	Algorithm string `json:"alg"`
	Content   string `json:"content"`
}

type property struct {
	Name  string `json:"name"`
	Value string `json:"value"`
}

type dependency struct {
	Ref       string   `json:"ref"`
	DependsOn []string `json:"dependsOn"`
}

// SBOM lists the Go modules in the driver's binary, glibc, and each file of the
// image, as CycloneDX. It reads them from the image's own bytes.
func (i Image) SBOM(version, commit string) ([]byte, error) {
	info, err := buildinfo.Read(bytes.NewReader(i.Tree[driverPath].Data))
	if err != nil {
		return nil, fmt.Errorf("list the Go modules of /%s: %w", driverPath, err)
	}
	glibc, err := i.glibc()
	if err != nil {
		return nil, err
	}
	goVersion, _, _ := strings.Cut(strings.TrimPrefix(info.GoVersion, "go"), " ")
	libraries := []component{glibc, goModule("stdlib", goVersion)}
	for _, module := range info.Deps {
		module = cmp.Or(module.Replace, module)
		libraries = append(libraries, goModule(module.Path, module.Version))
	}

	driver := goModule(info.Main.Path, "v"+version)
	driver.Type = "application"
	if commit != "" {
		driver.Properties = []property{{Name: "gpugraft:commit", Value: commit}}
	}
	uses := dependency{Ref: driver.Ref}
	for _, library := range libraries {
		uses.DependsOn = append(uses.DependsOn, library.Ref)
	}
	document := bom{Format: "CycloneDX", SpecVersion: "1.6", Version: 1, Components: append(libraries, i.Tree.files()...), Dependencies: []dependency{uses}}
	document.Metadata.Component = driver
	text, err := json.MarshalIndent(document, "", "  ")
	return append(text, '\n'), err
}

func goModule(path, version string) component {
	purl := "pkg:golang/" + path + "@" + url.QueryEscape(version)
	return component{Ref: purl, Type: "library", Name: path, Version: version, PURL: purl}
}

// glibcBanner is what libc.so.6 prints when it is run. Debian and Ubuntu put their package's version in it.
var glibcBanner = regexp.MustCompile(`GNU C Library \((?:(Debian|Ubuntu) GLIBC ([^)]+)|[^)]*)\) [a-z ]*version (\d+(?:\.\d+)+)`)

// glibc names the distribution's package where it can, since fixes are
// backported and the upstream version alone says little.
func (i Image) glibc() (component, error) {
	match := glibcBanner.FindSubmatch(i.Tree["usr/lib/libc.so.6"].Data)
	if match == nil {
		return component{}, errors.New("the image's libc.so.6 does not say which glibc it is")
	}
	distribution, packaged, upstream := strings.ToLower(string(match[1])), string(match[2]), string(match[3])
	name, purl := "glibc", "pkg:generic/glibc@"+upstream
	if distribution != "" {
		name, purl = "libc6", fmt.Sprintf("pkg:deb/%s/libc6@%s?arch=%s&upstream=glibc", distribution, url.QueryEscape(packaged), i.Arch)
	}
	return component{
		Ref: purl, Type: "library", Name: name, Version: cmp.Or(packaged, upstream), PURL: purl,
		CPE: "cpe:2.3:a:gnu:glibc:" + upstream + ":*:*:*:*:*:*:*",
	}, nil
}

func (t Tree) files() []component {
	var files []component
	for _, name := range slices.Sorted(maps.Keys(t)) {
		if entry := t[name]; !entry.Dir && entry.Link == "" {
			sum := hash{Algorithm: "SHA-256", Content: fmt.Sprintf("%x", sha256.Sum256(entry.Data))}
			files = append(files, component{Ref: "/" + name, Type: "file", Name: "/" + name, Hashes: []hash{sum}})
		}
	}
	return files
}

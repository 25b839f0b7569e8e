package moekern_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// cgo takes layouts, signatures and values from the header itself. These tests see to it that
// nothing there is left out, or bound to another name.

func find(pattern, text string) [][]string {
	matches := regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1)
	if matches == nil {
		panic("nothing matches " + pattern)
	}
	return matches
}

func uncommented(paths ...string) (text string) {
	for _, path := range paths {
		if !strings.HasSuffix(path, "_test.go") {
			text += string(must(os.ReadFile(path)))
		}
	}
	return regexp.MustCompile(`(?s)/\*.*?\*/|//[^\n]*`).ReplaceAllString(text, "")
}

func header() string  { return uncommented("../../include/moekern.h") }
func binding() string { return uncommented(must(filepath.Glob("*.go"))...) }

func goName(name string) string { return `(?i:` + strings.ReplaceAll(name, "_", "") + `)\b` }

func TestEveryConstantIsBoundToItsName(t *testing.T) {
	bound := map[string]string{}
	for _, match := range find(`(?m)^(?:\t|const )(\w+) +(?:\w+ +)?= C\.MOEKERN_(\w+)$`, binding()) {
		bound[match[2]] = match[1]
	}
	for _, match := range find(`MOEKERN_(\w+) (?:= )?\d`, header()) {
		if name := match[1]; !strings.EqualFold(bound[name], strings.ReplaceAll(name, "_", "")) {
			t.Errorf("MOEKERN_%s is bound to %q", name, bound[name])
		}
	}
}

func TestEveryFunctionIsCalled(t *testing.T) {
	called := map[string]bool{}
	for _, match := range find(`C\.(?:go_)?(moekern_\w+)\(`, binding()) {
		called[match[1]] = true
	}
	for _, match := range find(`(moekern_\w+)\([^*]`, header()) {
		if !called[match[1]] {
			t.Errorf("%s is never called", match[1])
		}
	}
}

func TestEveryFieldIsCarried(t *testing.T) {
	source := binding()
	// The structs that are not filled in from a Go struct, and the fields that are not.
	used := map[string]string{"error": `report\.`, "library_info": `library\.`, "context_info": `info\.`, "transfer": `transfer\.`, "tensor": `view\.`}
	derived := map[string]string{
		"type_count":    `type_count: +C\.size_t\(len\(a\.TypeRanges\)\)`,
		"bank_count":    `bank_count: +C\.size_t\(len\(a\.Banks\)\)`,
		"scratch":       `scratch: +c\.memory\(`,
		"scratch_bytes": `scratch_bytes: +C\.size_t\(scratch\.bytes\)`,
		"exchange":      `exchange: +c\.optionalExchange\(a\.Exchange\)`,
		"timeout_ms":    `timeout_ms: +c\.milliseconds\(a\.Timeout\)`,
	}
	for _, declared := range find(`(?s)struct moekern_(\w+) \{(.*?)\}`, header()) {
		name, literal := declared[1], source
		if used[name] == "" && !strings.Contains(declared[2], "opaque") {
			_, literal, _ = strings.Cut(source, "C.moekern_"+name+"{\n")
			literal, _, _ = strings.Cut(literal, "\n\t}")
		}
		for _, match := range find(`(\w+)(?:\[\w+\])?;`, declared[2]) {
			field, scope := match[1], literal
			pattern := `\t` + field + `: +(?:c\.\w+\("` + field + `", |C\.\w+\(|array\(c, )?\w\.` + goName(field)
			switch {
			case field == "opaque", field == "reserved", field == "struct_size" && name == "transfer":
				continue
			case name == "tensor" && field != "shape" && field != "strides":
				pattern = `C\.moekern_tensor\{.*\b` + field + `: `
			case field == "struct_size":
				pattern = `struct_size: +C\.sizeof_moekern_` + name + `\b`
			case used[name] != "":
				pattern = used[name] + field + `\b`
			case field == "all_to_all", field == "user":
				scope, pattern = source, `chosen\.`+field+`\b`
			case derived[field] != "":
				pattern = derived[field]
			}
			if !regexp.MustCompile(pattern).MatchString(scope) {
				t.Errorf("moekern_%s.%s is not carried under its own name", name, field)
			}
		}
	}
}

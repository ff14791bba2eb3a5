package config

import (
	"os"
	"reflect"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// fieldsOf returns the paths of the fields that a type decodes.
func fieldsOf(t reflect.Type, prefix string) (paths []string) {
	for field := range t.Fields() {
		switch name := field.Tag.Get("json"); {
		case name == "":
		case field.Type.Kind() == reflect.Pointer && field.Type.Elem().Kind() == reflect.Struct:
			paths = append(paths, fieldsOf(field.Type.Elem(), prefix+name+".")...)
		default:
			paths = append(paths, prefix+name)
		}
	}
	return paths
}

func TestManualHasExactlyTheFieldsOfEachKind(t *testing.T) {
	for page, kind := range map[string]reflect.Type{"sharing.md": reflect.TypeFor[sharing](), "claims.md": reflect.TypeFor[claimConfig]()} {
		text, err := os.ReadFile("../../../docs/" + page)
		require.NoError(t, err)
		table := regexp.MustCompile(`(?m)^\| field .*\n(\|.*\n)+`).Find(text)
		var documented []string
		for _, row := range regexp.MustCompile("(?m)^\\| `([^`]+)`").FindAllSubmatch(table, -1) {
			documented = append(documented, string(row[1]))
		}
		assert.ElementsMatch(t, fieldsOf(kind, ""), documented, page)
	}
}

package compat

import (
	"cmp"
	"fmt"
	"go/types"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// api lists what another module can use: the public packages' names, and the
// fields and methods of the internal types that those lead to.
func (s source) api() (lines []string) {
	var queue []types.Object
	for folder, pkg := range s.packages {
		for _, name := range pkg.Scope().Names() {
			if object := pkg.Scope().Lookup(name); object.Exported() && pkg.Name() != "main" && !strings.Contains(folder, "internal") {
				queue = append(queue, object)
			}
		}
	}
	mention := regexp.MustCompile(regexp.QuoteMeta(module) + `([\w/]+)\.(\w+)`)
	seen := map[types.Object]bool{}
	for ; len(queue) > 0; queue = queue[1:] {
		if seen[queue[0]] {
			continue
		}
		seen[queue[0]] = true
		for _, line := range describe(queue[0]) {
			lines = append(lines, strings.ReplaceAll(line, module, ""))
			for _, match := range mention.FindAllStringSubmatch(line, -1) {
				queue = append(queue, s.packages[match[1]].Scope().Lookup(match[2]))
			}
		}
	}
	return lines
}

// describe gives an interface one line, since a further method would break those who implement it.
func describe(object types.Object) []string {
	name := object.Pkg().Path() + "." + object.Name()
	switch object := object.(type) {
	case *types.Const:
		return []string{fmt.Sprint(name, " ", object.Type(), " = ", object.Val().ExactString())}
	case *types.TypeName:
		var lines []string
		if fields, ok := object.Type().Underlying().(*types.Struct); ok {
			lines = append(lines, name+" struct")
			for field := range fields.Fields() {
				if field.Exported() {
					lines = append(lines, name+"."+field.Name()+" "+spell(field.Type()))
				}
			}
		} else {
			lines = append(lines, name+" "+spell(object.Type().Underlying()))
		}
		for method := range types.NewMethodSet(types.NewPointer(object.Type())).Methods() {
			if method.Obj().Exported() {
				lines = append(lines, name+"."+method.Obj().Name()+" "+spell(method.Type()))
			}
		}
		return lines
	default:
		return []string{name + " " + spell(object.Type())}
	}
}

// spell leaves out the names of parameters, which are free to change.
func spell(t types.Type) string {
	switch t := t.(type) {
	case *types.Signature:
		unnamed := func(list *types.Tuple) *types.Tuple {
			var variables []*types.Var
			for v := range list.Variables() {
				variables = append(variables, types.NewParam(0, nil, "", v.Type()))
			}
			return types.NewTuple(variables...)
		}
		return types.NewSignatureType(nil, nil, nil, unnamed(t.Params()), unnamed(t.Results()), t.Variadic()).String()
	case *types.Interface:
		var methods []string
		for method := range t.Methods() {
			methods = append(methods, method.Name()+" "+spell(method.Type()))
		}
		return "interface{" + strings.Join(methods, "; ") + "}"
	default:
		return t.String()
	}
}

// documents names the type of each kind of JSON that gpugraft prints, stores or is given. Follow a type here when it moves.
var documents = map[string]string{
	"status": "internal/status.Node", "doctor": "internal/doctor.Report", "spec": "cmd/gpugraft.specOutput",
	"audit-record": "internal/audit.Record", "audit-held": "internal/auditquery.Holding", "audit-hours": "internal/bill.Row", "audit-gaps": "internal/auditquery.Gap",
	"claim-status": "claims/internal/report.deviceData", "claim-config": "claims/internal/config.claimConfig", "annotation": "nri/internal/containers.Annotation",
	"record": "internal/recorddir.envelope", "claim-record": "claims/internal/store.Claim", "pod-record": "claims/internal/store.Entitlement",
	"health-record": "gpu/internal/health.record", "journal-record": "gpu/internal/journal.Entry", "mps-order": "gpu/internal/mps.Order", "mps-status": "gpu/internal/mps.status",
}

// jsonFields lists each field of each document with its type, and says which are always there.
func (s source) jsonFields(t *testing.T) (lines []string) {
	for document, name := range documents {
		folder, name, _ := strings.Cut(name, ".")
		require.Contains(t, s.packages, folder)
		object := s.packages[folder].Scope().Lookup(name)
		require.NotNil(t, object, "%s has no %s", folder, name)
		lines = append(lines, fieldsOf(document+" ", object.Type())...)
	}
	return lines
}

func fieldsOf(path string, t types.Type) (lines []string) {
	if method, _, _ := types.LookupFieldOrMethod(t, true, nil, "MarshalJSON"); method != nil {
		return []string{path + " " + strings.TrimPrefix(t.String(), "*")}
	}
	switch t := t.Underlying().(type) {
	case *types.Pointer:
		return fieldsOf(path, t.Elem())
	case *types.Slice:
		return fieldsOf(path+"[]", t.Elem())
	case *types.Map:
		return fieldsOf(path+".*", t.Elem())
	case *types.Struct:
		for i := range t.NumFields() {
			name, options, _ := strings.Cut(reflect.StructTag(t.Tag(i)).Get("json"), ",")
			switch field := t.Field(i); {
			case field.Embedded() && name == "":
				lines = append(lines, fieldsOf(path, field.Type())...)
			case field.Exported() && name != "-":
				inner := path + "." + cmp.Or(name, field.Name())
				lines = append(lines, fieldsOf(inner, field.Type())...)
				if !strings.Contains(options, "omit") {
					lines = append(lines, inner+" is never left out")
				}
			}
		}
		return lines
	default:
		return []string{path + " " + t.String()}
	}
}

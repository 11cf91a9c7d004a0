package config

import (
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	yamlv3 "go.yaml.in/yaml/v3"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/intstr"
	kjson "sigs.k8s.io/json"
)

// refuseRepeats refuses a key that one map has twice: either value may be the
// one that was meant.
func (r *reader) refuseRepeats(doc Document, node *yamlv3.Node) {
	if node == nil {
		return
	}
	first := map[string]int{}
	for i, child := range node.Content {
		if node.Kind == yamlv3.MappingNode && i%2 == 0 && child.Value != "<<" {
			if line, repeated := first[child.Value]; repeated {
				r.problems = append(r.problems, Problem{
					Key: doc.key, Line: doc.offset + child.Line,
					Cause: fmt.Sprintf("%q is also set on line %d", child.Value, doc.offset+line),
					Mend:  "keep one of the two",
				})
			}
			first[child.Value] = child.Line
		}
		r.refuseRepeats(doc, child)
	}
}

func (r *reader) refuseUnknown(doc Document, path, name string, known []string) {
	mend := "remove it, or check its indentation"
	switch i := slices.IndexFunc(known, func(k string) bool { return alike(k, name) }); {
	// Between braces, a comma ends a value such as a selector.
	case strings.ContainsAny(name, "=!)"):
		mend = "if it is the rest of a value that has a comma, put that value in quotes"
	case i >= 0:
		mend = fmt.Sprintf("did you mean %q?", known[i])
	case len(known) <= 15:
		mend = "the fields here are " + strings.Join(known, ", ")
	}
	r.refuse(doc, join(path, name), "unknown field", mend)
}

// alike reports whether two names differ only in case, separators, and one slip of the hand.
func alike(a, b string) bool {
	plain := strings.NewReplacer("_", "", "-", "")
	a, b = plain.Replace(strings.ToLower(a)), plain.Replace(strings.ToLower(b))
	for a != "" && b != "" && a[0] == b[0] {
		a, b = a[1:], b[1:]
	}
	for a != "" && b != "" && a[len(a)-1] == b[len(b)-1] {
		a, b = a[:len(a)-1], b[:len(b)-1]
	}
	swapped := len(a) == 2 && len(b) == 2 && a[0] == b[1] && a[1] == b[0]
	return swapped || len(a) <= 1 && len(b) <= 1
}

func join(path, name string) string {
	if path == "" {
		return name
	}
	return path + "." + name
}

// locate finds what keeps raw from being decoded strictly into t. The decoder
// stops at the first wrong type and gives no list index, so this descends until
// it reaches the values that fail on their own.
func (r *reader) locate(doc Document, path string, raw json.RawMessage, t reflect.Type) {
	for t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	// What a server adds is dropped, so a later release's fields there are no mistake.
	if path == "status" || path == "metadata.managedFields" {
		return
	}
	if unknown, err := kjson.UnmarshalStrict(raw, reflect.New(t).Interface()); err == nil && len(unknown) == 0 {
		return
	}
	var items []json.RawMessage
	var entries map[string]json.RawMessage
	leaf := reflect.PointerTo(t).Implements(reflect.TypeFor[json.Unmarshaler]())
	switch {
	case !leaf && t.Kind() == reflect.Slice && json.Unmarshal(raw, &items) == nil:
		for i, item := range items {
			r.locate(doc, fmt.Sprintf("%s[%d]", path, i), item, t.Elem())
		}
	case !leaf && t.Kind() == reflect.Map && json.Unmarshal(raw, &entries) == nil:
		for _, name := range slices.Sorted(maps.Keys(entries)) {
			r.locate(doc, join(path, name), entries[name], t.Elem())
		}
	case !leaf && t.Kind() == reflect.Struct && json.Unmarshal(raw, &entries) == nil:
		fields := jsonFields(t)
		for _, name := range slices.Sorted(maps.Keys(entries)) {
			if field, known := fields[name]; known {
				r.locate(doc, join(path, name), entries[name], field)
			} else {
				r.refuseUnknown(doc, path, name, slices.Sorted(maps.Keys(fields)))
			}
		}
	default:
		r.refuse(doc, path, "the value has the wrong form", "write "+expected(t))
	}
}

func jsonFields(t reflect.Type) map[string]reflect.Type {
	fields := map[string]reflect.Type{}
	for field := range t.Fields() {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		if name == "" && field.Anonymous {
			maps.Copy(fields, jsonFields(field.Type))
		} else if name != "" && name != "-" {
			fields[name] = field.Type
		}
	}
	return fields
}

func expected(t reflect.Type) string {
	switch {
	case t == reflect.TypeFor[resource.Quantity]():
		return "a quantity, such as 100m or 256Mi"
	case t == reflect.TypeFor[intstr.IntOrString]():
		return "a whole number, or text such as 10%"
	case t.Kind() == reflect.String:
		return "text, in quotes if it looks like a number or like true or false"
	case t.Kind() == reflect.Bool:
		return "true or false, without quotes"
	case t.Kind() == reflect.Slice:
		return "a list"
	case t.Kind() == reflect.Map || t.Kind() == reflect.Struct:
		return "a map of fields"
	default:
		return "a whole number, without quotes"
	}
}

// Package patch builds the bodies of PATCH requests.
package patch

import (
	"encoding/json"
	"fmt"
)

// Operations is a JSON patch.
type Operations []Operation

// Operation is one step of a JSON patch.
type Operation struct {
	Op    string          `json:"op"`
	Path  string          `json:"path"`
	Value json.RawMessage `json:"value"`
}

// Set replaces the value at a path whole, or adds it.
func Set[T any](path string, value T) Operation {
	return Operation{Op: "add", Path: path, Value: JSON(value)}
}

// Guard makes a patch fail with a conflict unless the object has this resource version.
func Guard(resourceVersion string) Operation {
	return Set("/metadata/resourceVersion", resourceVersion)
}

// Object is one level of a merge patch, where nil removes a field.
type Object map[string]any

// JSON encodes API objects and patches, none of which can fail to encode.
func JSON[T any](value T) []byte {
	text, err := json.Marshal(value)
	if err != nil {
		panic(fmt.Sprintf("encoding %T: %v", value, err))
	}
	return text
}

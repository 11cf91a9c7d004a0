package config

import (
	"fmt"
	"regexp"
	"strings"

	yamlv3 "go.yaml.in/yaml/v3"
)

var loneTag = regexp.MustCompile(`!(\s|$)`)

// refuseTags refuses each value that starts with a single !. YAML takes that
// for a tag and drops it, so `! spot` would come to mean its opposite.
func (r *reader) refuseTags(doc Document) {
	// The parser keeps no trace of a tag with no name, so each gets one.
	tree, err := parseTree(loneTag.ReplaceAll(doc.text, []byte("!lone$1")))
	// This may be JSON that is not YAML, and JSON has no tags.
	if err != nil {
		return
	}
	for _, top := range tree.Content {
		r.refuseTagsUnder(doc, "", top)
	}
}

func (r *reader) refuseTagsUnder(doc Document, path string, node *yamlv3.Node) {
	if node.Style&yamlv3.TaggedStyle != 0 && !strings.HasPrefix(node.Tag, "!!") {
		r.refuse(doc, path, "YAML drops a word that starts with !", "put the value in quotes, with the ! inside them")
	}
	for i, child := range node.Content {
		if node.Kind == yamlv3.MappingNode {
			r.refuseTagsUnder(doc, join(path, node.Content[i-i%2].Value), child)
		} else {
			r.refuseTagsUnder(doc, fmt.Sprintf("%s[%d]", path, i), child)
		}
	}
}

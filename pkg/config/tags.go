package config

// This file finds values that start with an unquoted !. YAML takes that for
// the start of a tag and drops it, so `! spot` would come to mean its opposite.

import (
	"encoding/json"
	"regexp"
	"strings"

	yamlv3 "go.yaml.in/yaml/v3"
)

// standIn is a private-use character, which means nothing to YAML.
const standIn = "\ue000"

// exclamation matches each !, except that it takes one of YAML's own tags whole.
var exclamation = regexp.MustCompile(`!!(?:str|int|float|bool|null|seq|map|merge)\s|!`)

func tagProblem(doc Document, line int) Problem {
	return Problem{Key: doc.key, Line: line, Cause: "YAML drops a word that starts with !", Mend: "put the value in quotes, with the ! inside them"}
}

// refuseTags is for a document that parses.
func (r *reader) refuseTags(doc Document) {
	if json.Valid(doc.text) {
		return
	}
	problems, err := findTags(doc)
	// Only in a tag can the stand-in break the syntax, as it does before a map.
	if err != nil {
		problems = []Problem{tagProblem(doc, syntaxProblem(doc, err).Line)}
	}
	r.problems = append(r.problems, problems...)
}

// findTags parses the document with a stand-in for each !, as the parser keeps no trace of some tags and fails on others.
func findTags(doc Document) ([]Problem, error) {
	tree, err := parseTree(exclamation.ReplaceAllFunc(doc.text, func(match []byte) []byte {
		if string(match) == "!" {
			return []byte(standIn)
		}
		return match
	}))
	if err != nil {
		return nil, err
	}
	return tagsUnder(doc, tree), nil
}

func tagsUnder(doc Document, node *yamlv3.Node) []Problem {
	var problems []Problem
	if unquoted := node.Style&^yamlv3.TaggedStyle == 0; unquoted && strings.HasPrefix(node.Value, standIn) {
		problems = append(problems, tagProblem(doc, doc.offset+node.Line))
	}
	for _, child := range node.Content {
		problems = append(problems, tagsUnder(doc, child)...)
	}
	return problems
}

package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	yamlv3 "go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"sigs.k8s.io/yaml"
)

// Document is one YAML or JSON document of a file.
type Document struct {
	// JSON is the document as kubectl would send it.
	JSON json.RawMessage

	text   []byte // as written
	key    string
	offset int          // lines of the file before this document
	tree   *yamlv3.Node // for line numbers
}

// Documents splits a file into its documents, leaving out empty ones, under
// the same limits as [Parse]. The name goes into the error, a [Problems].
func Documents(name string, content []byte) ([]Document, error) {
	r := newReader()
	docs := r.documents(name, content)
	if len(r.problems) > 0 {
		return nil, r.found()
	}
	return docs, nil
}

// Text returns a file as UTF-8, with plain line ends and no byte order mark.
func Text(content []byte) (string, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), content)
	if err != nil || !utf8.Valid(text) || bytes.IndexByte(text, 0) >= 0 {
		return "", errors.New("this is not UTF-8 text")
	}
	// Files joined with cat keep their byte order marks at the start of a line.
	return strings.ReplaceAll(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text)), "\n\ufeff", "\n"), nil
}

// YAML is the document as written, comments and all, unless that was as JSON.
func (d Document) YAML() []byte {
	if converted, err := yaml.JSONToYAML(d.JSON); err == nil && json.Valid(d.text) {
		return converted
	}
	text := bytes.TrimLeft(d.text, "\n")
	// A last line end would become part of a block of text that lacks one.
	if ended := slices.Concat(text, []byte("\n")); !bytes.HasSuffix(text, []byte("\n")) {
		if same, err := yaml.YAMLToJSON(ended); err == nil && bytes.Equal(same, d.JSON) {
			return ended
		}
		converted, _ := yaml.JSONToYAML(d.JSON) // it came from YAML
		return converted
	}
	return text
}

// reader collects the problems of one input, and counts it against the limits.
type reader struct {
	problems  Problems
	nodesLeft int
	pasted    map[string]int // by key, the first line with a suspect space
}

func newReader() *reader { return &reader{nodesLeft: maxNodes, pasted: map[string]int{}} }

func (r *reader) refuse(doc Document, field, cause, mend string) {
	r.problems = append(r.problems, Problem{Key: doc.key, Line: doc.lineOf(field), Field: field, Cause: cause, Mend: mend})
}

func (r *reader) documents(key string, content []byte) []Document {
	text, err := Text(content)
	if err != nil {
		r.refuse(Document{key: key}, "", err.Error(), "save the file as UTF-8")
		return nil
	}
	if at := pastedSpace.FindStringIndex(text); at != nil {
		r.pasted[key] = 1 + strings.Count(text[:at[0]], "\n")
	}
	var docs []Document
	for _, doc := range split(key, text) {
		if r.nodesLeft < 0 {
			break
		}
		if r.convert(&doc) && string(doc.JSON) != "null" {
			docs = append(docs, doc)
		}
	}
	return docs
}

// pastedSpace finds a no-break space where YAML needs a plain one, as after a copy from a web page.
var pastedSpace = regexp.MustCompile(`(?m)^[ -]*(?:[\w./-]+:)?\x{a0}`)

// found returns the problems. A no-break space may be meant, as inside a block
// of text, so it is named only in a file that has some problem.
func (r *reader) found() Problems {
	var all Problems
	for _, p := range r.problems {
		if line := r.pasted[p.Key]; line > 0 {
			all = append(all, Problem{Key: p.Key, Line: line, Cause: "a no-break space stands for a space", Mend: "type it again"})
			delete(r.pasted, p.Key)
		}
		all = append(all, p)
	}
	return all
}

var separator = regexp.MustCompile(`(?m)^---(?:[ \t]|$)`)

// split cuts at `---` lines, and between JSON values that follow one another.
func split(key, text string) []Document {
	var docs []Document
	offset := 0
	for _, part := range separator.Split(text, -1) {
		for _, piece := range jsonValues([]byte(part)) {
			if len(bytes.TrimSpace(piece)) > 0 {
				docs = append(docs, Document{key: key, offset: offset, text: piece})
			}
			offset += bytes.Count(piece, []byte("\n"))
		}
	}
	return docs
}

// jsonValues returns text in one piece unless it is a stream of JSON values.
func jsonValues(text []byte) [][]byte {
	var pieces [][]byte
	decoder := json.NewDecoder(bytes.NewReader(text))
	for start := int64(0); ; start = decoder.InputOffset() {
		var value json.RawMessage
		switch err := decoder.Decode(&value); {
		case errors.Is(err, io.EOF):
			return append(pieces, text[start:])
		case err != nil || value[0] != '{':
			return [][]byte{text}
		}
		pieces = append(pieces, text[start:decoder.InputOffset()])
	}
}

// convert fills in the document's tree and JSON. The limits are checked on the
// tree, where aliases are not yet expanded.
func (r *reader) convert(doc *Document) bool {
	isJSON := json.Valid(doc.text)
	source := doc.text
	if isJSON {
		// JSON has tabs only as white space, and escapes that YAML lacks.
		source = jsonOnly.ReplaceAllFunc(bytes.ReplaceAll(source, []byte("\t"), []byte(" ")), func(odd []byte) []byte {
			return fmt.Appendf(nil, "%x", odd)
		})
	}
	tree, err := parseTree(source)
	if err == nil {
		doc.tree = tree
		if !r.withinLimits(*doc) {
			return false
		}
		doc.JSON = bytes.TrimSpace(doc.text)
		if !isJSON {
			doc.JSON, err = yaml.YAMLToJSON(doc.text)
		}
	}
	if err == nil {
		return true
	}
	// If a document does not parse as written, and does without its tags, they are the cause.
	if tags, _ := findTags(*doc); doc.tree == nil && len(tags) > 0 {
		r.problems = append(r.problems, tags...)
	} else {
		r.problems = append(r.problems, syntaxProblem(*doc, err))
	}
	return false
}

var jsonOnly = regexp.MustCompile(`\\.|[^\n -~]`)

func parseTree(text []byte) (*yamlv3.Node, error) {
	var tree, more yamlv3.Node
	decoder := yamlv3.NewDecoder(bytes.NewReader(text))
	if err := decoder.Decode(&tree); err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	// The converter would silently stop after the first of two documents.
	switch err := decoder.Decode(&more); {
	case err == nil:
		return nil, fmt.Errorf("yaml: line %d: a second document starts with no --- line", more.Line)
	case !errors.Is(err, io.EOF):
		return nil, err
	}
	return &tree, nil
}

var (
	syntaxLine = regexp.MustCompile(`^yaml: line (\d+): (.*)`)
	tabIndent  = regexp.MustCompile(`^[ -]*\t\s*[^\s#]`)
)

// syntaxProblem passes on only the parser's fixed phrases, those that come
// with a line. Its other errors quote the input, which may be a Secret.
func syntaxProblem(doc Document, err error) Problem {
	p := Problem{Key: doc.key, Line: doc.offset + 1, Mend: "check the indentation and quoting at or below this line"}
	match := syntaxLine.FindStringSubmatch(err.Error())
	switch {
	case match != nil:
		line, _ := strconv.Atoi(match[1])
		p.Line, p.Cause = doc.offset+line, "not valid YAML: "+match[2]
		// The parser names the line where the enclosing value began.
		for i, text := range strings.Split(string(doc.text), "\n") {
			if i+1 >= line && tabIndent.MatchString(text) {
				p.Line, p.Cause, p.Mend = doc.offset+i+1, "a tab is used for indentation", "indent with spaces"
				break
			}
		}
	case strings.Contains(err.Error(), "anchor"):
		p.Cause, p.Mend = "an alias (*name) has no anchor (&name) before it", "define the anchor, or quote a value that starts with *"
	default:
		p.Cause = "the document that starts here is not valid YAML"
	}
	return p
}

// lineOf returns the line of a field, or of the nearest field around it.
func (d Document) lineOf(field string) int {
	if d.tree == nil || len(d.tree.Content) == 0 {
		return 0
	}
	node := d.tree.Content[0]
	line := node.Line
	for field != "" && node != nil {
		var next *yamlv3.Node
		for i, child := range node.Content {
			step := fmt.Sprintf("[%d]", i)
			if node.Kind == yamlv3.MappingNode {
				step = child.Value
				if i%2 == 1 {
					continue
				}
			}
			rest, found := strings.CutPrefix(field, step)
			if !found || rest != "" && rest[0] != '.' && rest[0] != '[' {
				continue
			}
			field, line, next = strings.TrimPrefix(rest, "."), child.Line, child
			if node.Kind == yamlv3.MappingNode {
				next = node.Content[i+1]
			}
			break
		}
		node = next
	}
	return d.offset + line
}

// subtree returns the tree under a key of the document's top level.
func (d Document) subtree(key string) *yamlv3.Node {
	if d.tree == nil || len(d.tree.Content) == 0 {
		return nil
	}
	top := d.tree.Content[0].Content
	for i := 0; i+1 < len(top); i += 2 {
		if top[i].Value == key {
			return top[i+1]
		}
	}
	return nil
}

// item returns the i-th entry of a List as a document of its own.
func (d Document) item(i int, raw json.RawMessage) Document {
	item := Document{key: d.key, offset: d.offset, JSON: raw, text: raw}
	if items := d.subtree("items"); items != nil && i < len(items.Content) {
		item.tree = &yamlv3.Node{Kind: yamlv3.DocumentNode, Content: items.Content[i : i+1]}
	}
	return item
}

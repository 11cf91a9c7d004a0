package placeholder

import (
	"net/url"
	"slices"
	"strings"

	netutils "k8s.io/utils/net"
)

// URL fills in the placeholders in the path and the query of a URL. A list has commas between its names.
func (s Subject) URL(text string) (*url.URL, *Error) {
	const form = "write it as http://prometheus.monitoring:9090 or https://example.com/path"
	written, err := url.Parse(text)
	switch {
	// The text is not repeated, as it may hold a password.
	case err != nil || written.Scheme != "http" && written.Scheme != "https" || written.Hostname() == "":
		return nil, &Error{"invalid URL", form}
	case written.User != nil:
		return nil, &Error{"the URL has a user name or a password", "put credentials in a Secret, and list that in the chart's checkEndpoints"}
	case written.Port() != "" && !isPort(written.Port()):
		return nil, &Error{"the URL's port is out of range", "write one from 1 to 65535"}
	case strings.Contains(written.Host, "$"):
		return nil, &Error{"the host has a placeholder", "use placeholders only in the path and the query"}
	}
	path, query, hasQuery := strings.Cut(text, "?")
	path, mistake := s.expand(path, escapingBy(url.PathEscape))
	if mistake == nil && hasQuery {
		query, mistake = s.expand(query, escapingBy(url.QueryEscape))
		path += "?" + query
	}
	if mistake != nil {
		return nil, mistake
	}
	filled, err := url.Parse(path)
	switch {
	case err != nil || strings.ContainsAny(filled.RawQuery, " \t"):
		return nil, &Error{"invalid URL", "write a space as %20"}
	// A server would take it out of the path to which its credentials are limited.
	case slices.ContainsFunc(strings.FieldsFunc(filled.Path, isSeparator), func(part string) bool { return part == ".." }):
		return nil, &Error{"the URL's path has ..", "write the path that it stands for"}
	}
	return filled, nil
}

func isPort(text string) bool {
	_, err := netutils.ParsePort(text, false)
	return err == nil
}

// isSeparator has those that only some servers know, too.
func isSeparator(r rune) bool { return r == '/' || r == '\\' || r == ';' }

func escapingBy(escape func(string) string) escaper {
	return func(_ string, values []string) (string, *Error) { return joinEscaped(values, escape, ","), nil }
}
